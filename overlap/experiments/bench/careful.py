"""The `pytorch` baseline: the best layer that a careful user would write for several ranks.

A token travels once to each of its ranks. The tokens are cut into chunks, whose all-to-alls run on
a second stream, and autograd keeps each operation's backward on the stream of its forward. The host
waits once, for all chunks' counts. Every sum of rows is a gather, so nothing needs atomics.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap._torch_private import sm_carveout, varying_rows
from overlap.config import BenchConfig
from overlap.cuda import Stream
from overlap.experiments.bench import baseline
from overlap.experiments.bench.all_to_all import AllToAll
from overlap.experiments.bench.timing import interleave
from overlap.experiments.bench.workload import Workload
from overlap.experts import Weights
from overlap.runtime import Runtime

CHUNKS = (1, 2, 4)


def _sum_at(rows: Tensor, places: Tensor) -> Tensor:
    return (rows[places.clamp(min=0)] * (places >= 0)[..., None]).sum(1)


class _Copy(torch.autograd.Function):
    """`x[sources]`. Row n of `places` says where the copies of row n are, and is padded with -1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x[sources]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_at(grad, ctx.saved_tensors[0]), None, None


class _Sum(torch.autograd.Function):
    """Its transpose."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _sum_at(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[ctx.saved_tensors[0]], None, None


def _pack(x: Tensor, weights: Tensor, sources: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    return _Copy.apply(x, sources, places), _Copy.apply(weights, sources, places)


def _unpack(rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
    return _Sum.apply(rows, sources, places)


def _experts(
    x: Tensor, weights: Tensor, order: Tensor, places: Tensor, ends: Tensor, *matrices: Tensor
) -> Tensor:
    sources = order // weights.shape[1]
    results = baseline.mlp(_Copy.apply(x, sources, places), ends, *matrices)
    factors = _Copy.apply(weights.reshape(-1, 1), order, places.reshape(-1, 1))
    return _Sum.apply((results * factors).to(x.dtype), sources, places)


def _compiled(
    function: Callable[..., Any], *by_rows: Tensor, fixed: tuple[Tensor, ...] = ()
) -> Any:
    """One compiled graph serves every number of rows."""
    return baseline.fast(function, by_rows[0])(*map(varying_rows, by_rows), *fixed)


class _Chunk(NamedTuple):
    #: For each rank, the rows that go there and that come from there.
    sent: list[int]
    received: list[int]
    picks: int


class RowPerRank:
    """A `Layer`. Its backward pass has to run in `leaving_room` too."""

    def __init__(self, runtime: Runtime, chunks: int) -> None:
        self.all_to_all, self._chunks, self._device = AllToAll(runtime), chunks, runtime.device
        overlaps = chunks > 1 and runtime.device.type == "cuda"
        self._side = torch.cuda.Stream(runtime.device, priority=-1) if overlaps else None

    def leaving_room(self) -> AbstractContextManager[None]:
        """A slowed link's pause takes an SM, for which a GEMM on all of them would have to wait."""
        return sm_carveout(2 if self._side is not None and self.all_to_all.link.gb_s else 0)

    def _count(self, owners: list[Tensor]) -> tuple[list[Tensor], list[_Chunk]]:
        """For each chunk, [ranks, tokens]: where a token goes."""
        ranks = self.all_to_all.ranks
        every = torch.arange(ranks, device=self._device)[:, None, None]
        picks = [(part == every).sum(2) for part in owners]
        goes = [part > 0 for part in picks]
        mine = torch.stack([part.sum(1) for part in (*goes, *picks)], 1).flatten()
        each = [2 * len(owners)] * ranks
        counts = torch.stack([mine, self.all_to_all(mine, each, each)])
        (sent, _), (received, arriving) = counts.view(2, ranks, 2, -1).permute(0, 2, 3, 1).tolist()
        return goes, list(map(_Chunk, sent, received, map(sum, arriving)))

    def _aside(
        self, tensors: tuple[Tensor, ...], sent: list[int], received: list[int]
    ) -> Callable[[], list[Tensor]]:
        """Start their all-to-alls. The result waits for them."""
        caller, side = Stream.current(self._device), Stream(self._device, self._side)
        side.wait(caller.record())
        with side.use():
            arrived = [self.all_to_all(tensor, sent, received) for tensor in tensors]
        done = side.record()
        if side.queue is not None and caller.queue is not None:
            for given, made in zip(tensors, arrived, strict=True):
                given.record_stream(side.queue)
                made.record_stream(caller.queue)

        def wait() -> list[Tensor]:
            caller.wait(done)
            return arrived

        return wait

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Weights) -> Tensor:
        if self.all_to_all.ranks == 1:
            return baseline.local_experts(x, ids, weights, experts)
        local, matrices = len(experts.down), (experts.gate_up, experts.down)
        xs, picks, factors = (part.tensor_split(self._chunks) for part in (x, ids, weights))
        goes, chunks = self._count([part // local for part in picks])
        routes, dispatches, combines = [], [], []
        for rows, some, weight, mask, chunk in zip(xs, picks, factors, goes, chunks, strict=True):
            ranks, sources = torch.nonzero_static(mask, size=sum(chunk.sent)).T.contiguous()
            places = torch.where(mask, mask.flatten().cumsum(0).view_as(mask) - 1, -1)
            routes.append((sources, places.T.contiguous()))
            theirs = some[sources] - (ranks * local)[:, None]
            theirs = torch.where((theirs >= 0) & (theirs < local), theirs, local).int()
            packed = (*_compiled(_pack, rows, weight, *routes[-1]), theirs)
            dispatches.append(self._aside(packed, chunk.sent, chunk.received))
        for dispatch, chunk in zip(dispatches, chunks, strict=True):
            rows, weight, some = dispatch()
            order, inverse, ends = baseline.sort(some, local)
            places = torch.where(some < local, inverse.view_as(some), -1)
            by_rows = (rows, weight, order[: chunk.picks], places)
            results = _compiled(_experts, *by_rows, fixed=(ends, *matrices))
            combines.append(self._aside((results,), chunk.received, chunk.sent))
        pairs = zip(combines, routes, strict=True)
        sums = [_compiled(_unpack, *combine(), *route) for combine, route in pairs]
        return torch.cat(sums) if len(sums) > 1 else sums[0]


def fastest(workload: Workload, config: BenchConfig) -> tuple[int, Callable[[], object]]:
    """The best number of chunks, and the checked step with it. May raise `CannotRun`."""
    runtime, steps = workload.runtime, {}

    def step(layer: RowPerRank) -> object:
        with layer.leaving_room():
            return workload.step(layer)

    overlaps = runtime.device.type == "cuda" and runtime.transport.ranks > 1
    for chunks in CHUNKS if overlaps else CHUNKS[:1]:
        layer = RowPerRank(runtime, chunks)
        steps[str(chunks)] = partial(step, layer)
        layer.all_to_all.rehearse(steps[str(chunks)])
        workload.check({"pytorch": layer})
    times = interleave(steps, config.model_copy(update={"rounds": 2}), runtime)
    best = min(times, key=lambda name: times[name].median)
    return int(best), steps[best]
