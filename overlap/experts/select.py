"""Chooses how the experts run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from overlap.config import RuntimeConfig
from overlap.cuda import driver, triton_obstacle
from overlap.experts import hopper, portable, reference, reference_fp8
from overlap.experts.base import Backward, Forward, Kind
from overlap.experts.fused.kernels import MAX_LOCAL_EXPERTS, MAX_TOP_K, most_experts
from overlap.fp8 import TILE


@dataclass(frozen=True)
class Path:
    """An implementation of the experts, and why it was chosen."""

    #: `hopper`, `portable` or `torch`.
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

_PORTABLE = Path(
    "portable", "fused kernels in Triton", portable.PortableForward, portable.PortableBackward
)


def _obstacle(kind: Kind, top_k: int, kernels: str) -> str | None:
    device, dtype, (experts, hidden, intermediate), form = kind
    if device.type != "cuda" or driver.sm_version(driver.architecture(device)) < 80:
        return "the fused kernels need a GPU from sm_80 on"
    if kernels == "torch":
        return f"kernels is set to {kernels}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the fused kernels take bf16 and fp16, not {dtype}"
    if form.activation is None:
        return "no overlap.Activation computes what the model's own activation does"
    if hidden % 8 or intermediate % 8:
        return f"the fused kernels take sizes in multiples of 8, not {hidden} x {intermediate}"
    if experts > MAX_LOCAL_EXPERTS:
        return f"the fused kernels take {MAX_LOCAL_EXPERTS} experts a rank, not {experts}"
    if top_k > MAX_TOP_K:
        return f"the fused kernels take top-{MAX_TOP_K} at most, not top-{top_k}"
    return None


def _portable_obstacle(kind: Kind, fp8: bool) -> str | None:
    experts, hidden, intermediate = kind.sizes
    most = most_experts(portable.tiling_for(driver.architecture(kind.device)).shared_bytes)
    if fp8:
        return "only Hopper's own kernels compute in FP8, and not the portable ones"
    if kind.form.lora_ranks:
        return "only Hopper's own kernels take LoRA adapters, and not the portable ones"
    if experts > most:
        return f"on this GPU the fused kernels take {most} experts a rank, not {experts}"
    if 2 * hidden * intermediate > portable.MAX_MATRIX_ELEMENTS:
        return f"{hidden} x {intermediate} is too large for the portable kernels"
    if needed := triton_obstacle():
        return f"the portable kernels need {needed}"
    return None


def _fp8_obstacle(kind: Kind) -> str | None:
    (_, hidden, intermediate), form = kind.sizes, kind.form
    if hidden % TILE or intermediate % TILE:
        return f"the FP8 kernels take multiples of {TILE}, not {hidden} x {intermediate}"
    if form.lora_ranks:
        return "the FP8 kernels take no LoRA adapters"
    if any(form.biased) or (form.activation and form.activation.interleaved):
        return "the FP8 kernels take neither biases nor interleaved weights"
    return None


def choose(
    kind: Kind, top_k: int, kernels: str = "auto", *, fp8: bool = False, tile: int = 256
) -> Path:
    """Our fused kernels if they can take these experts, else plain PyTorch."""
    obstacle = _obstacle(kind, top_k, kernels)
    if obstacle is None and (kernels == "portable" or driver.architecture(kind.device) != "sm_90a"):
        obstacle = _portable_obstacle(kind, fp8)
        if obstacle is None:
            return _PORTABLE
    obstacle = obstacle or (_fp8_obstacle(kind) if fp8 else None)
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
        return Path("hopper", *_FUSED[bool(kind.form.lora_ranks), tile])
    return Path("torch", obstacle, reference.TorchForward, reference.TorchBackward)


def choose_for(config: RuntimeConfig, kind: Kind, top_k: int, fp8: bool = False) -> Path:
    """The same under a runtime's settings."""
    if config.gemm == "torch" and not fp8:
        return Path(
            "torch", "gemm is set to torch", reference.TorchForward, reference.TorchBackward
        )
    return choose(kind, top_k, config.kernels, fp8=fp8, tile=config.gemm_tile)
