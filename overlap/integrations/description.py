"""`overlap.describe`: which kernels a model's experts get, and why."""

import torch
from torch import nn

from overlap import experts
from overlap.errors import require_types
from overlap.integrations.hf.convert import converted_as, weights_of
from overlap.moe.layer import Experts
from overlap.runtime.sharding import Sharded


def _weights(module: nn.Module) -> experts.Weights | None:
    """Of all ranks."""
    if isinstance(module, Experts):
        return module.weights()
    return weights_of(module, lambda whole: whole) if converted_as(module) else None


def _expected(mark: Sharded, kind: experts.Kind) -> experts.Path:
    engine, (_, hidden, width) = mark.engine, kind.sizes
    sizes = (engine.local_experts(mark.num_experts), hidden, width)
    mine = kind._replace(device=engine.device, sizes=sizes)
    return experts.choose_for(engine.config, mine, 1, mark.quantized is not None)


def _spare(mark: Sharded) -> list[str]:
    if (spares := mark.engine.transport.last_hop.spares) is None:
        return []
    slots, size = mark.engine.config.spare_experts, spares.pool.bytes / 2**20
    return [f"spare_experts: {slots} on each rank, whose slots take {size:.1f} MiB for all layers"]


def _lines(mark: Sharded, weights: experts.Weights | None) -> tuple[str, ...]:
    here = mark.engine.local_experts(mark.num_experts)
    count = f"{mark.num_experts} experts, {here} on this rank"
    if weights is None:
        return count, "they run the module's own forward pass"
    kind = weights.kind()
    (_, hidden, width), dtype = kind.sizes, str(kind.dtype).removeprefix("torch.")
    traits = [f"{hidden} x {width}", dtype, f"activation {weights.activation}"]
    traits += ["biases"] * any(kind.form.biased) + ["transposed"] * any(kind.form.transposed)
    path = mark.path or _expected(mark, kind)
    when = "ran" if mark.path else "without autocast they will run"
    how = (
        f"PyTorch's kernels, the slow path: {path.reason}" if path.name == "torch" else path.reason
    )
    return f"{count}: {', '.join(traits)}", f"{when} on {how}", *_spare(mark)


def _together(names: list[str]) -> str:
    more = f" and {len(names) - 1} more like it, up to {names[-1]}"
    return names[0] + more if len(names) > 2 else " and ".join(names)


@torch.no_grad()
def describe(model: nn.Module) -> str:
    """Text on each MoE layer of ours in the model: its kernels, and the reason for a slow path.

    For a layer that has been called, that is how its last call ran. It needs no other rank.
    """
    require_types(model=(model, nn.Module))
    layers: dict[int, tuple[str, Sharded, experts.Weights | None]] = {}
    for name, module in model.named_modules():
        if mark := Sharded.of(module):  # a wrapper comes first, and shares its module's mark
            outermost, _, weights = layers.get(id(mark), (name or type(module).__name__, 0, None))
            layers[id(mark)] = outermost, mark, weights or _weights(module)
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, mark, weights in layers.values():
        alike.setdefault(_lines(mark, weights), []).append(name)
    text = ["\n  ".join([_together(names), *lines]) for lines, names in alike.items()]
    return "\n".join(text) or (
        f"This {type(model).__name__} has no MoE layer of overlap's. overlap.parallelize converts "
        "a transformers model."
    )
