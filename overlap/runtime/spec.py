"""What a layer's calls have in common. It is worked out once for each kind of layer."""

from dataclasses import dataclass

import torch

from overlap import experts
from overlap.a2a import Format
from overlap.errors import InputError
from overlap.fp8 import packed_width
from overlap.runtime.codec import Codec
from overlap.runtime.engine import Engine
from overlap.schedulers import costs

#: A call makes room for the worst case, and waits for no count, if that takes no more than this.
SMALL_CALL_BYTES = 32 * 2**20


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """Layers with the same one share their launch plans."""

    engine: Engine
    dtype: torch.dtype
    #: Of all ranks.
    num_experts: int
    sizes: costs.Layer
    path: experts.Path
    #: How many `Weights.tensors` the routed experts have.
    tensors: int
    lora_ranks: tuple[int, ...]
    #: None if there is no shared expert.
    shared_path: experts.Path | None
    codec: Codec
    conversion: experts.Conversion | None
    #: What the routed experts' gradients are multiplied by.
    grad_scale: float
    #: See `Request.few_picks`.
    few_picks: int
    #: What comes home in a forward pass, and in a backward pass.
    row: Format
    grad_row: Format


def _traits(weights: experts.Weights) -> tuple[object, ...]:
    """All that `experts.choose` looks at. A model's own activation would keep the model alive."""
    gate_up, down, first_bias, down_bias, gate, _, _ = weights
    layout = (down.shape, gate_up.is_contiguous(), down.is_contiguous(), weights.lora_ranks())
    return *layout, first_bias is None, down_bias is None, isinstance(gate, experts.Gated) and gate


def spec_of(
    engine: Engine,
    weights: experts.Weights,
    shared: experts.Weights | None,
    num_experts: int,
    top_k: int,
    fp8: bool,
    grad_scale: float,
) -> LayerSpec:
    """For this rank's `weights`, in the tokens' dtype."""
    facts = (num_experts, top_k, fp8, grad_scale)
    key = (weights.down.dtype, _traits(weights), shared and _traits(shared), facts)
    return engine.specs.get(key, _make, engine, weights, shared, *facts)


def _make(
    engine: Engine,
    weights: experts.Weights,
    shared: experts.Weights | None,
    num_experts: int,
    top_k: int,
    fp8: bool,
    grad_scale: float,
) -> LayerSpec:
    config, dtype, (count, hidden, width) = engine.config, weights.down.dtype, weights.down.shape
    codec = codec_of(engine, dtype, fp8)
    back = hidden * dtype.itemsize
    out = packed_width(hidden) if codec.travel_packed else back
    path = experts.choose(weights, top_k, config.kernels, fp8=fp8, tile=config.gemm_tile)
    # On a CPU nothing runs ahead of the host, so experts lose nothing by counting for themselves.
    waits_anyway = path.forward.wants_counts and engine.device.type == "cuda"
    waits_anyway |= config.mover == "copy_engines" and engine.transport.ranks > 1
    return LayerSpec(
        engine,
        dtype,
        num_experts,
        costs.Layer(hidden, width, top_k, count, engine.transport.ranks, out, back, fp8),
        path,
        len(weights.tensors()),
        weights.lora_ranks(),
        shared and experts.choose(shared, 1, config.kernels, tile=config.gemm_tile),
        codec,
        codec.conversion(dtype, hidden),
        grad_scale,
        -1 if waits_anyway else SMALL_CALL_BYTES // (2 * back + 3 * width * dtype.itemsize),
        Format(dtype, hidden, top_k),
        Format(dtype, hidden, top_k, weights=True),
    )


def codec_of(engine: Engine, dtype: torch.dtype, fp8_experts: bool) -> Codec:
    """For rows of this dtype."""
    packs = engine.config.packs_rows(fp8_experts)
    if (packs or fp8_experts) and dtype == torch.float64:
        raise InputError("FP8 takes rows of bf16, fp16 or fp32, not torch.float64")
    return Codec(packs, fp8_experts, engine.config.kernels)
