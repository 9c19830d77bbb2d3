"""The operations in plain PyTorch: the CPU path, the fallback, and the kernels' test oracle."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.counts import BAD_ID, COLUMNS, PICKS, ROWS, Counts, Cut
from overlap.a2a.faults import ErrorRecord, Fault, Problem
from overlap.a2a.handle import Counting, Handle
from overlap.a2a.header import FLOATS
from overlap.a2a.memory import fence
from overlap.a2a.ops.base import EPOCH, LEVEL, Handshake, Transfer
from overlap.a2a.rows import Buffers, Format, Rows
from overlap.a2a.runs import Run
from overlap.a2a.throttle import hold
from overlap.cuda import Plan, Stream


def acquire(handshake: Handshake) -> bool:
    """Whether no rank has failed. What the awaited signals cover may then be read."""
    fence()
    return handshake.failed is None or not handshake.failed.any()


def _release(handshake: Handshake) -> None:
    if handshake.lowered is not None:
        handshake.lowered[LEVEL] = 0
    if handshake.raised is not None:
        handshake.raised[EPOCH : EPOCH + 1] += 1
        fence()
        handshake.raised[LEVEL] = handshake.level


def _report(errors: ErrorRecord, fault: Fault) -> None:
    if errors.fields is not None and not errors.fields[0]:
        errors.fields[:] = np.clip(fault, 1 - 2**31, 2**31 - 1)
        fence()
        if errors.failed is not None:
            errors.failed[0] = 1


def _poison(rows: Rows) -> None:
    for part in rows.tensors():
        part.fill_(torch.nan if part.is_floating_point() else -1)


def _targets(ids: Tensor, cut: Cut) -> Tensor:
    """[tokens, ranks]: 1 where a token goes."""
    real = (ids >= 0) & (ids < cut.experts)
    ranks = torch.where(real, ids // (cut.experts // cut.ranks), cut.ranks)
    return ids.new_zeros((len(ids), cut.ranks + 1)).scatter_(1, ranks, 1)[:, :-1]


def _routed(job: Transfer, handle: Handle, piece: int, rank: int) -> tuple[Tensor, Tensor]:
    """The tokens of a piece that go to `rank`, and their rows there."""
    assert handle.routes is not None
    first, end = handle.bounds[piece], handle.bounds[piece + job.pieces]
    routes = handle.routes[first:end]
    tokens, entries = (routes[..., 0] == rank).nonzero(as_tuple=True)
    return tokens + first, routes[tokens, entries, 1].long()


def _count(
    handshake: Handshake, errors: ErrorRecord, cut: Cut, counting: Counting, stamped: Any
) -> None:
    records = counting.ids.new_zeros((cut.ranks, cut.pieces, cut.width))
    for record, (first, end) in zip(records.unbind(1), pairwise(counting.bounds), strict=True):
        ids = counting.ids[first:end]
        real = (ids >= 0) & (ids < cut.experts)
        picks = ids[real].bincount(minlength=cut.experts).view(cut.ranks, -1)
        record[:, ROWS], record[:, PICKS] = _targets(ids, cut).sum(0), picks.sum(1)
        if cut.by_expert:
            record[:, COLUMNS:] = picks
        for bad_id in ids[~real & (ids != -1)][:1].tolist():
            record[:, BAD_ID] = bad_id
            _report(errors, Fault(Problem.BAD_ID, counting.layer, cut.rank, bad_id, cut.experts))
    if counting.counts is not None:
        counting.counts.view(-1)[: records.numel()] = records.roll(-cut.origin, 0).flatten()
    if stamped is not None:
        fence()
        stamped[0] = counting.stamp
    _release(handshake)


def _by_target(counts: Any, cut: Cut) -> Counts:
    """[target, record, piece, column]: the records that each target gets, round the ring."""
    shape, ring = (cut.ranks, cut.pieces, cut.width), np.arange(cut.ranks)
    if cut.packed:
        return np.broadcast_to(counts.cpu().clone().numpy(), (cut.ranks, *shape))
    everyone = counts[:, : np.prod(shape)].reshape(cut.ranks, *shape)
    return everyone[np.subtract.outer(ring, ring) % cut.ranks, ring]


def _is_sound(
    errors: ErrorRecord, cut: Cut, counting: Counting, loads: Counts, stamps: Any
) -> bool:
    layer, capacity = counting.layer, counting.capacity
    faults = [
        *(
            Fault(Problem.OUT_OF_STEP, layer, cut.rank, r, 0)
            for r in np.flatnonzero(stamps != counting.stamp).tolist()
        ),
        *(
            Fault(Problem.FULL, layer, r, loads[r], capacity)
            for r in np.flatnonzero(loads > capacity).tolist()
        ),
    ]
    for fault in faults[:1]:
        _report(errors, fault)
    return not faults


def _place(
    handshake: Handshake,
    errors: ErrorRecord,
    cut: Cut,
    counting: Counting,
    routes: Tensor,
    starts: Tensor | None,
    counts: Any,
    stamps: Any,
) -> None:
    healthy, records, ring = acquire(handshake), _by_target(counts, cut), np.arange(cut.ranks)
    if healthy and errors.fields is not None:
        healthy = _is_sound(errors, cut, counting, records[..., PICKS].sum((1, 2)), stamps)
    mine = (ring - cut.origin) % cut.ranks
    rows = (
        records[..., ROWS] * (cut.to_self | (ring != mine[cut.rank]))[:, None]
    )  # [target, record, piece]
    first, totals = (rows.cumsum(1) - rows)[ring, mine], rows.sum(1)  # [target, piece]
    if not cut.packed:
        first += totals.cumsum(1) - totals
    first[ring == cut.own] = 0
    if starts is not None:
        found = np.array([0, *totals[cut.rank].cumsum()]).clip(max=counting.room * healthy)
        starts.copy_(torch.from_numpy(found))

    for piece, (start, end) in enumerate(pairwise(counting.bounds)):
        goes = _targets(counting.ids[start:end], cut)
        ranks = goes.argsort(dim=1, descending=True, stable=True)[:, : cut.fanout]
        row = (goes.cumsum(0) - 1 + goes.new_tensor(first[:, piece])).gather(1, ranks)
        fits = (goes.gather(1, ranks) > 0) & ((ranks == cut.own) | (row < counting.room * healthy))
        routes[start:end] = torch.stack([ranks, row], 2).masked_fill(~fits[..., None], -1)
    _release(handshake)


def _signal(handshake: Handshake, starts: Tensor | None, pieces: range) -> None:
    if not acquire(handshake) and starts is not None:
        starts[pieces.start + 1 : pieces.stop + 1] = int(starts[pieces.start])
    _release(handshake)


def _write_signal(handshake: Handshake) -> None:
    _release(handshake)


def _carry(
    row: Format, here: Rows, there: Buffers, runs: list[list[Run]], piece: int, outward: bool
) -> None:
    for run in runs[piece]:
        near = _parts(here, row)[run.here : run.here + run.rows].tensors()
        far = there.rows(run.rank, row)[run.there : run.there + run.rows].tensors()
        for source, target in zip(*((near, far) if outward else (far, near)), strict=True):
            target.copy_(source)


def _parts(rows: Rows, row: Format) -> Rows:
    return Rows(rows.x, rows.ids if row.ids else None, rows.weights if row.weights else None)


def _throttle(job: Transfer, starts: Tensor | None, piece: int, started: float) -> None:
    if job.gb_s:
        hold(started, job.row.bytes / job.gb_s, starts, piece)


def _dispatch(
    handshake: Handshake, job: Transfer, tokens: Rows, handle: Handle, piece: int, targets: Buffers
) -> None:
    started = time.monotonic()
    for rank in range(job.ranks) if acquire(handshake) else ():
        chosen, rows = _routed(job, handle, piece, rank)
        if rank == job.own or not len(chosen):
            continue
        sent, target = tokens[chosen], targets.rows(rank, job.row)
        target.x[rows] = sent.x
        if sent.ids is not None and sent.weights is not None:
            assert target.ids is not None and target.weights is not None
            local = sent.ids - rank * job.experts_per_rank
            theirs = (local >= 0) & (local < job.experts_per_rank)
            target.ids[rows] = torch.where(theirs, local, -1).int()
            target.weights[rows] = torch.where(theirs, sent.weights, 0)
    _throttle(job, handle.starts, piece, started)
    _release(handshake)


def _copy(
    handshake: Handshake,
    job: Transfer,
    source: Rows,
    target: Rows,
    starts: Tensor | None,
    piece: int,
    rows: int,
) -> None:
    healthy, started = acquire(handshake), time.monotonic()
    run = slice(rows) if starts is None else slice(*starts[piece : piece + 2].tolist())
    source, target = (_parts(rows, job.row)[run] for rows in (source, target))
    for to, part in zip(target.tensors(), source.tensors(), strict=True):
        to.copy_(part)
    if not healthy:
        _poison(target)
    _throttle(job, starts, piece, started)
    _release(handshake)


def _combine(
    handshake: Handshake, job: Transfer, sums: Rows, handle: Handle, piece: int, sources: Buffers
) -> None:
    first, end = handle.bounds[piece], handle.bounds[piece + job.pieces]
    out, healthy, started = sums[first:end], acquire(handshake), time.monotonic()
    totals = [torch.zeros_like(part, dtype=job.row.weight_dtype) for part in out.tensors()]
    for rank in range(job.ranks) if healthy else ():
        chosen, rows = _routed(job, handle, piece, rank)
        if len(chosen):
            results = sums[chosen] if rank == job.own else sources.rows(rank, job.row)[rows]
            for total, part in zip(totals, results.tensors(), strict=True):
                total.index_add_(0, chosen - first, part.to(total.dtype))
    for part, total in zip(out.tensors(), totals, strict=True):
        if job.padded:  # the kernel leaves anything there, so a reader must show up
            assert handle.routes is not None
            total[(handle.routes[first:end, :, 0] < 0).all(1)] = torch.nan
        part.copy_(total)
    if not healthy:
        _poison(out)
    _throttle(job, handle.starts, piece, started)
    _release(handshake)


def adding(function: Callable[..., None]) -> Callable[..., None]:
    """The method of `Ops` that adds a call of `function` to a plan."""

    def add(_: object, plan: Plan, stream: Stream, *arguments: Any) -> None:
        plan.call(stream, function, *arguments)

    return add


class Reference:
    """Implements `Ops`. On a GPU it waits for the device often."""

    name = "torch"
    dtypes = FLOATS
    dispatch, combine = adding(_dispatch), adding(_combine)
    carry, write_signal = adding(_carry), adding(_write_signal)

    def count(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        errors: ErrorRecord,
        cut: Cut,
        counting: Any,
        stamped: np.ndarray | None = None,
    ) -> None:
        plan.call(stream, _count, handshake, errors, cut, counting, stamped)

    def place(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        errors: ErrorRecord,
        cut: Cut,
        counting: Any,
        routes: Any,
        starts: Any,
        counts: np.ndarray | Tensor | None,
        stamps: np.ndarray | None = None,
    ) -> None:
        plan.call(stream, _place, handshake, errors, cut, counting, routes, starts, counts, stamps)

    def signal(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        starts: Any = None,
        pieces: range = range(0),
    ) -> None:
        plan.call(stream, _signal, handshake, starts, pieces)

    def copy(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        job: Transfer,
        source: Any,
        target: Any,
        starts: Any = None,
        piece: int = 0,
        *,
        rows: int = 0,
        writes: bool = False,
    ) -> None:
        plan.call(stream, _copy, handshake, job, source, target, starts, piece, rows)
