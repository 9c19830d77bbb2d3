"""What a PyTorch user would write instead of our layer.

A row for each pick goes through `all_to_all_single`, and the experts are `grouped_mm` under
`torch.compile`. For a mirror, copy engines stand in for the collective, over the same link.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from overlap.a2a import Throttle
from overlap.cuda import Stream, at_once
from overlap.errors import DeviceError
from overlap.experts import Weights
from overlap.runtime import Runtime

_PIECES = 16


def _mlp(rows: Tensor, ends: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.grouped_mm(rows, gate_up.mT, offs=ends).chunk(2, dim=1)
    return F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)


def _sort(ids: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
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
    order, inverse, ends = _sort(ids, len(down))
    rows = _mlp(_Spread.apply(x, order, inverse, ids.shape[1]), ends, gate_up, down)
    if weights is None:
        return _Spread.apply(rows, inverse, order, 1)
    return _weigh(rows, order, inverse, weights)


def _spread(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    return _Spread.apply(x, order, inverse, copies)


@functools.cache
def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def _fast(function: Callable[..., Tensor], like: Tensor) -> Callable[..., Tensor]:
    """The compiler takes `grouped_mm` in bf16 only, and is of no interest on a CPU."""
    return _compile(function) if like.is_cuda and like.dtype == torch.bfloat16 else function


def can_run(weights: Weights) -> bool:
    """`grouped_mm` needs rows in multiples of 16 bytes."""
    return all(size * weights.down.itemsize % 16 == 0 for size in weights.down.shape[1:])


def local_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Weights) -> Tensor:
    """The layer on a single rank."""
    return _fast(_experts, x)(x, ids, weights, experts.gate_up, experts.down)


class CopyEngines:
    """Sends rows out to pinned host memory and back, piece by piece, both directions at once."""

    def __init__(self, device: torch.device) -> None:
        self._out, self._back = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._host = torch.empty(0)

    def round_trip(self, source: Tensor, target: Tensor) -> None:
        """Queue the copies. The caller's stream continues after them."""
        if self._host.numel() < source.numel() or self._host.dtype != source.dtype:
            self._host = torch.empty(source.numel(), dtype=source.dtype, pin_memory=True)
        host = self._host[: source.numel()].view(source.shape)
        caller = torch.cuda.current_stream(source.device)
        self._out.wait_stream(caller)
        pieces = (tensor.chunk(_PIECES) for tensor in (source, host, target))
        for piece, half_way, to in zip(*pieces, strict=True):
            with torch.cuda.stream(self._out):
                half_way.copy_(piece, non_blocking=True)
            self._back.wait_stream(self._out)
            with torch.cuda.stream(self._back):
                to.copy_(half_way, non_blocking=True)
        caller.wait_stream(self._back)


class _Linear(torch.autograd.Function):
    """A linear map `there`, such as a collective, with its transpose `back`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Any, back: Any) -> Tensor:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad), None, None


class CannotRun(DeviceError):
    """The baseline has failed on some rank, and every rank knows."""


class ExpertParallel:
    """The layer on any number of ranks, real or mirrored."""

    def __init__(self, runtime: Runtime) -> None:
        self._ranks, self._mirrored = runtime.transport.ranks, runtime.world_size == 1
        over_pcie = runtime.device.type == "cuda" and runtime.transport.staged
        self._engines = CopyEngines(runtime.device) if self._mirrored and over_pcie else None
        self._link = Throttle(runtime.config.link_gb_s, runtime.device)
        self._slow, self._device = bool(runtime.config.link_gb_s), runtime.device
        self._group, self._rehearsing = runtime.engine.group, False

    def rehearse(self, step: Callable[[], object]) -> None:
        """Run a step in which the ranks agree, before each collective, that none has failed."""
        self._rehearsing, failure = True, None
        try:
            step()
        except CannotRun:
            raise
        except (RuntimeError, MemoryError) as error:
            failure = (str(error) or repr(error)).splitlines()[0]
        finally:
            self._rehearsing = False
        self._agree(failure)

    def _agree(self, failure: str | None) -> None:
        if failures := list(filter(None, self._group.gather(failure, "try plain PyTorch"))):
            raise CannotRun(failures[0])

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        rows, out = rows.contiguous(), rows.new_empty((sum(received), *rows.shape[1:]))
        if self._rehearsing:
            self._agree(None)
        if not self._mirrored:
            dist.all_to_all_single(out, rows, received, sent)
        elif rows.is_floating_point():
            self._slowed(self._link.start)
            self._mirror(rows, out, sent[0])
            self._slowed(self._link.finish, rows[sent[0] :].nbytes)
        else:
            out.copy_(rows)
        return out

    def _slowed(self, add: Callable[..., None], *arguments: int) -> None:
        if self._slow:
            with at_once(self._device) as plan:
                add(plan, Stream.of_caller(self._device), *arguments)

    def _mirror(self, rows: Tensor, out: Tensor, own: int) -> None:
        if self._engines is None:
            out.copy_(rows)
        else:
            out[:own] = rows[:own]
            self._engines.round_trip(rows[own:], out[own:])

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Weights) -> Tensor:
        ranks, local = self._ranks, len(experts.down)
        if ranks == 1:
            return local_experts(x, ids, weights, experts)
        order, inverse, ends = _sort(ids, ranks * local)
        counts = ends.diff(prepend=ends.new_zeros(1)).long()
        arriving = self._all_to_all(counts, [local] * ranks, [local] * ranks)
        sent, received = torch.stack([counts, arriving]).view(2, ranks, local).sum(2).tolist()
        there = functools.partial(self._all_to_all, sent=sent, received=received)
        back = functools.partial(self._all_to_all, sent=received, received=sent)

        rows = _Linear.apply(_fast(_spread, x)(x, order, inverse, ids.shape[1]), there, back)
        every = torch.arange(local, device=x.device).repeat(ranks)
        local_ids = every.repeat_interleave(arriving, output_size=len(rows))[:, None]
        rows = _fast(_experts, x)(rows, local_ids, None, experts.gate_up, experts.down)
        return _fast(_weigh, x)(_Linear.apply(rows, back, there), order, inverse, weights)
