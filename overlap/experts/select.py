"""Chooses how the experts run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from overlap.cuda import driver
from overlap.experts import hopper, reference, reference_fp8
from overlap.experts.base import SWIGLU, Backward, Forward, Weights
from overlap.fp8 import TILE


@dataclass(frozen=True)
class Path:
    """An implementation of the experts, and why it was chosen."""

    #: `hopper` or `torch`.
    name: str
    reason: str
    forward: type[Forward]
    backward: type[Backward]
    #: In FP8, makes `Weights.quantized` from `gate_up` and `down`. Given an earlier result and a
    #: bool on the device, it writes that result again if the bool says that they have changed.
    quantize: Callable[..., tuple[Tensor, ...]] | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


#: By whether there are adapters, and the tile's width.
_FUSED: dict[tuple[bool, int], tuple[str, type[Forward], type[Backward]]] = {
    (False, 256): ("fused kernels", hopper.HopperForward, hopper.HopperBackward),
    (False, 128): ("fused kernels, narrow tiles", hopper.NarrowForward, hopper.NarrowBackward),
    (True, 256): ("fused kernels with LoRA", hopper.LoraForward, hopper.LoraBackward),
    (True, 128): (
        "fused kernels with LoRA, narrow tiles",
        hopper.NarrowLoraForward,
        hopper.NarrowLoraBackward,
    ),
}


def _obstacle(weights: Weights, kernels: str) -> str | None:
    experts, hidden, intermediate = weights.down.shape
    device, dtype = weights.down.device, weights.down.dtype
    if device.type != "cuda" or driver.architecture(device) != "sm_90a":
        return "the fused kernels need a Hopper GPU"
    if kernels != "auto":
        return f"kernels is set to {kernels}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the fused kernels take bf16 and fp16, not {dtype}"
    if weights.gate != SWIGLU:
        other = getattr(weights.gate, "activation", "the model's own activation")
        return f"the fused kernels have gated silu, not {other}"
    if not (weights.gate_up.is_contiguous() and weights.down.is_contiguous()):
        return "the fused kernels take no transposed weights"
    if weights.gate_up_bias is not None or weights.down_bias is not None:
        return "the fused kernels take no biases"
    if hidden % 8 or intermediate % 8:
        return f"the fused kernels take sizes in multiples of 8, not {hidden} x {intermediate}"
    if experts > hopper.MAX_LOCAL_EXPERTS:
        return f"the fused kernels take {hopper.MAX_LOCAL_EXPERTS} experts a rank, not {experts}"
    return None


def choose(
    weights: Weights, top_k: int, kernels: str = "auto", *, fp8: bool = False, tile: int = 256
) -> Path:
    """Our fused kernels if they can take these experts, else plain PyTorch."""
    _, hidden, intermediate = weights.down.shape
    obstacle = _obstacle(weights, kernels)
    if obstacle is None and top_k > hopper.MAX_TOP_K:
        obstacle = f"the fused kernels take top-{hopper.MAX_TOP_K} at most, not top-{top_k}"
    if obstacle is None and fp8 and weights.lora:
        obstacle = "the FP8 kernels take no LoRA adapters"
    if obstacle is None and fp8 and (hidden % TILE or intermediate % TILE):
        obstacle = f"the FP8 kernels take multiples of {TILE}, not {hidden} x {intermediate}"
    if fp8 and obstacle is None:
        passes = (hopper.Fp8Forward, hopper.Fp8Backward)
        return Path("hopper", "fused FP8 kernels", *passes, hopper.quantize_weights)
    if fp8:
        references = (
            reference_fp8.Fp8Forward,
            reference_fp8.Fp8Backward,
            reference_fp8.quantize_weights,
        )
        return Path("torch", f"FP8's rounding without its speed: {obstacle}", *references)
    if obstacle is None:
        return Path("hopper", *_FUSED[bool(weights.lora), tile])
    return Path("torch", obstacle, reference.TorchForward, reference.TorchBackward)
