"""What a PyTorch user would write instead of our experts: `grouped_mm` under `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overlap.config import RuntimeConfig
from overlap.experiments.bench.all_to_all import AllToAll
from overlap.experts import Weights
from overlap.runtime import Runtime


def mlp(rows: Tensor, ends: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.grouped_mm(rows, gate_up.mT, offs=ends).chunk(2, dim=1)
    return F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)


def sort(ids: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts the ids, its inverse, and where each group ends."""
    ordered, order = ids.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=ids.device)
    )
    every = torch.arange(groups, device=ids.device)
    return order, inverse, torch.searchsorted(ordered, every, right=True, out_int32=True)


class _Spread(torch.autograd.Function):
    """`x[order // copies]`. Its gradient is a gather and a sum, which beats autograd's scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x[order // copies]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[ctx.saved_tensors[0]].unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


def _weigh(rows: Tensor, order: Tensor, inverse: Tensor, weights: Tensor) -> Tensor:
    picks = _Spread.apply(rows, inverse, order, 1).unflatten(0, weights.shape)
    return (picks * weights[..., None]).sum(1).to(rows.dtype)


def _experts(
    x: Tensor, ids: Tensor, weights: Tensor | None, gate_up: Tensor, down: Tensor
) -> Tensor:
    order, inverse, ends = sort(ids, len(down))
    rows = mlp(_Spread.apply(x, order, inverse, ids.shape[1]), ends, gate_up, down)
    if weights is None:
        return _Spread.apply(rows, inverse, order, 1)
    return _weigh(rows, order, inverse, weights)


def _spread(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    return _Spread.apply(x, order, inverse, copies)


@functools.cache
def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def fast(function: Callable[..., Tensor], like: Tensor) -> Callable[..., Tensor]:
    """The compiler takes `grouped_mm` in bf16 only, and is of no interest on a CPU."""
    return _compile(function) if like.is_cuda and like.dtype == torch.bfloat16 else function


def can_run(weights: Weights) -> bool:
    """`grouped_mm` needs rows in multiples of 16 bytes."""
    return all(size * weights.down.itemsize % 16 == 0 for size in weights.down.shape[1:])


def obstacle(config: RuntimeConfig, weights: Weights) -> str | None:
    """What keeps plain PyTorch from being timed beside such a runtime."""
    if config.mirror_rank is not None:
        return "its mirror cannot play an uneven rank"
    if config.mirrored_nodes > 1:
        return "its mirror cannot play two hops"
    return None if can_run(weights) else "grouped_mm cannot take these sizes"


def local_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Weights) -> Tensor:
    """The layer on a single rank."""
    return fast(_experts, x)(x, ids, weights, experts.gate_up, experts.down)


class RowPerPick:
    """The usual form of the layer on several ranks: a row for each pick, and no chunks."""

    def __init__(self, runtime: Runtime) -> None:
        self.all_to_all = AllToAll(runtime)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Weights) -> Tensor:
        swap, ranks, local = self.all_to_all, self.all_to_all.ranks, len(experts.down)
        if ranks == 1:
            return local_experts(x, ids, weights, experts)
        order, inverse, ends = sort(ids, ranks * local)
        counts = ends.diff(prepend=ends.new_zeros(1)).long()
        arriving = swap(counts, [local] * ranks, [local] * ranks)
        sent, received = torch.stack([counts, arriving]).view(2, ranks, local).sum(2).tolist()

        rows = swap(fast(_spread, x)(x, order, inverse, ids.shape[1]), sent, received)
        every = torch.arange(local, device=x.device).repeat(ranks)
        local_ids = every.repeat_interleave(arriving, output_size=len(rows))[:, None]
        rows = fast(_experts, x)(rows, local_ids, None, experts.gate_up, experts.down)
        return fast(_weigh, x)(swap(rows, received, sent), order, inverse, weights)
