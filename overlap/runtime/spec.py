"""What a layer's calls have in common. It is worked out once for each kind of layer."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from overlap import experts
from overlap.a2a import Format
from overlap.config import MAX_EXPERTS
from overlap.cuda import Cache
from overlap.errors import ConfigError, InputError
from overlap.experts import few_tokens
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
    form: experts.Form
    #: None if there is no shared expert.
    shared_path: experts.Path | None
    codec: Codec
    conversion: experts.Conversion | None
    #: What the routed experts' gradients are multiplied by.
    grad_scale: float
    #: See `Request.few_picks`.
    few_picks: int
    #: Up to this many tokens on any rank, a call without gradients gets `FewTokensForward`.
    few_tokens: int
    #: What comes home in a forward pass, and in a backward pass.
    row: Format
    grad_row: Format
    #: The slots that each rank has for copies of other ranks' experts.
    spare: int
    #: What `runtime.decoding` has lowered.
    decoding: Cache[Any] = field(default_factory=Cache)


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
    key = (weights.kind(), shared and shared.kind(), num_experts, top_k, fp8, grad_scale)
    return engine.specs.get(key, _make, engine, weights, *key)


def _warn_of_a_fallback(engine: Engine, path: experts.Path) -> None:
    """Once for each reason, and on one rank. Whoever has set `kernels` or `gemm` knows."""
    unasked = path.name == "torch" and engine.config.kernels == engine.config.gemm == "auto"
    if unasked and engine.device.type == "cuda" and path.reason not in engine.warned:
        engine.warned.add(path.reason)
        if engine.transport.health.rank == 0:
            warnings.warn(
                f"the experts run on PyTorch's kernels, which are slower: {path.reason}. "
                "overlap.describe(model) shows each layer's kernels",
                stacklevel=2,
            )


def spare_slots(engine: Engine, kind: experts.Kind) -> int:
    """How many a layer gets. More than the node's other experts could not be filled."""
    ranks, count = engine.transport.last_hop.ranks, kind.sizes[0]
    spare = min(engine.config.spare_experts, (ranks - 1) * count)
    if ranks * (count + spare) > MAX_EXPERTS:
        raise ConfigError(
            f"with spare_experts, a node's {ranks * count} experts and {ranks * spare} slots are "
            f"more than {MAX_EXPERTS}"
        )
    return spare


def _make(
    engine: Engine,
    weights: experts.Weights,
    kind: experts.Kind,
    shared: experts.Kind | None,
    num_experts: int,
    top_k: int,
    fp8: bool,
    grad_scale: float,
) -> LayerSpec:
    config, (_, dtype, (count, hidden, width), form) = engine.config, kind
    ranks, gated = engine.transport.ranks, weights.gate_up.shape[1] > width
    codec = codec_of(engine, dtype, fp8)
    back = hidden * dtype.itemsize
    out = packed_width(hidden) if codec.travel_packed else back
    spare = spare_slots(engine, kind)
    path = experts.choose_for(
        config, kind._replace(sizes=(count + spare, hidden, width)), top_k, fp8
    )
    _warn_of_a_fallback(engine, path)
    # On a CPU nothing runs ahead of the host, so experts lose nothing by counting for themselves.
    waits_anyway = path.forward.wants_counts and engine.device.type == "cuda"
    waits_anyway |= config.mover == "copy_engines" and ranks > 1
    return LayerSpec(
        engine,
        dtype,
        num_experts,
        costs.Layer(hidden, width, top_k, count, ranks, out, back, fp8, gated),
        path,
        len(weights.tensors()),
        form,
        shared and experts.choose_for(config, shared, 1),
        codec,
        codec.conversion(dtype, hidden),
        grad_scale,
        -1 if waits_anyway else SMALL_CALL_BYTES // (2 * back + 3 * width * dtype.itemsize),
        -1 if fp8 or path.name == "torch" else few_tokens.most_tokens(kind, top_k, ranks),
        Format(dtype, hidden, top_k),
        Format(dtype, hidden, top_k, weights=True),
        spare,
    )


def codec_of(engine: Engine, dtype: torch.dtype, fp8_experts: bool) -> Codec:
    """For rows of this dtype."""
    packs = engine.config.packs_rows(fp8_experts)
    if (packs or fp8_experts) and dtype == torch.float64:
        raise InputError("FP8 takes rows of bf16, fp16 or fp32, not torch.float64")
    return Codec(packs, fp8_experts, engine.config.kernels)
