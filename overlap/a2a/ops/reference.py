"""The operations in plain PyTorch: the CPU path, the fallback, and the kernels' test oracle."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.capacity import Fault, Layout, Problem, overflow, picks_by_rank
from overlap.a2a.ops.base import Alarm, Early, Gate, Places, Placing
from overlap.a2a.plan import BAD_ID, HEADER, TOKENS, Counts
from overlap.a2a.rows import Rows
from overlap.a2a.tag import FLOATS
from overlap.cuda import Stream


def _healthy(gate: Gate) -> bool:
    return gate.failed is None or not gate.failed.any()


def _leave(gate: Gate) -> None:
    if gate.raised is not None:
        value = (int(gate.raised[0]) + 1) % 2**32 if gate.relative else gate.round
        if gate.relative and gate.signatures is not None:
            gate.signatures[0, value % 2] = gate.signature
        gate.raised[0] = value


def _stranger(gate: Gate, rank: int) -> int | None:
    """The first rank that has left another signature."""
    if gate.awaited is None or gate.signatures is None:
        return None
    differs = np.flatnonzero(gate.signatures[:, gate.awaited[rank] % 2] != gate.signature)
    return int(differs[0]) if len(differs) else None


def _poison(rows: Rows) -> None:
    for part in rows.tensors():
        part.fill_(torch.nan if part.is_floating_point() else -1)


def _slots(routes: Tensor, rank: int, first: int) -> tuple[Tensor, Tensor]:
    """The tokens that go to `rank`, and their rows there."""
    tokens, entries = (routes[..., 0] == rank).nonzero(as_tuple=True)
    return tokens, routes[tokens, entries, 1].long() + first


def _first_row(early: Early, target: int) -> int | None:
    counts, rank = early.counts, early.rank
    mirror = len(counts) == 1
    below, own = (counts[0, :target], rank) if mirror else (counts[:rank, target], target)
    first = int(below.sum() - below[own : own + 1].sum())
    return first if first + counts[rank, target] <= early.capacity else None


def _packed_places(reports: Counts, ranks: int, placing: Placing) -> tuple[Counts, Counts]:
    """A `Layout` as if everything fitted."""
    rank, pieces = placing.rank, reports.shape[1]
    first, remote = np.zeros((pieces, ranks), np.int64), np.zeros((pieces, 2), np.int64)
    for chunk, these in enumerate(np.arange(pieces).reshape(placing.chunks, -1)):
        for target in range(ranks):
            if len(reports) < ranks:
                rows, holder, me = reports[0, these, HEADER : HEADER + ranks], rank, target
            else:
                rows, holder, me = reports[:, these, HEADER + target].T.copy(), target, rank
            own, rows[:, holder] = rows[:, holder].copy(), 0
            stops = rows.sum(1).cumsum()
            starts = stops - rows.sum(1)
            if me == holder:
                remote[these] = np.stack([starts, stops], 1)
            mine = stops[-1] + own.cumsum() - own if me == holder else starts + rows[:, :me].sum(1)
            first[these, target] = chunk * placing.capacity.chunk_rows + mine
    return first, remote


class Reference:
    """Implements `Ops`. On a GPU it waits for the device often."""

    name = "torch"
    dtypes = FLOATS

    def plan(
        self,
        stream: Stream,
        gate: Gate,
        ids: Tensor,
        routes: Tensor,
        reports: Tensor,
        bounds: list[int],
        ranks: int,
    ) -> None:
        experts = reports.shape[1] - HEADER - ranks
        with stream.use():
            for report, (start, stop) in zip(reports, pairwise(bounds), strict=True):
                if start == stop:  # as most pieces of a small call are
                    report.zero_()
                    continue
                picks = ids[start:stop]
                real = (picks >= 0) & (picks < experts)
                goes = picks.new_zeros((stop - start, ranks + 1))
                goes.scatter_(1, torch.where(real, picks // (experts // ranks), ranks), 1)
                goes = goes[:, :ranks]
                order = goes.argsort(dim=1, descending=True, stable=True)[:, : routes.shape[1]]
                route = torch.stack([order, (goes.cumsum(0) - 1).gather(1, order)], dim=2)
                routes[start:stop] = route.masked_fill(goes.gather(1, order)[..., None] == 0, -1)

                bad = picks[~real & (picks != -1)]
                report[TOKENS] = stop - start
                report[BAD_ID] = bad[0] if len(bad) else 0
                report[HEADER : HEADER + ranks] = goes.sum(0)
                report[HEADER + ranks :] = picks[real].bincount(minlength=experts)
        _leave(gate)

    def lay_out(
        self,
        stream: Stream,
        gate: Gate,
        alarm: Alarm,
        reports: Tensor,
        placing: Placing,
        layout: Layout,
    ) -> None:
        entered, stranger = _healthy(gate), _stranger(gate, placing.rank)
        healthy = entered and stranger is None
        with stream.use():
            counts, ranks = reports.cpu().clone().numpy(), layout.first.shape[1]
            capacity, pieces = placing.capacity, counts.shape[1] // placing.chunks
            picks = picks_by_rank(counts, ranks, placing.chunks)
            first, remote = _packed_places(counts, ranks, placing)
            fits = (healthy & (picks <= capacity.chunk_picks)).repeat(pieces, 0)
            layout.first.copy_(torch.from_numpy(np.where(fits, first, -1)))
            layout.remote.copy_(torch.from_numpy(remote * fits[:, placing.rank, None]))
        fault = overflow(picks, capacity, placing.layer)
        for source, piece in np.argwhere(counts[:, :, BAD_ID])[:1]:
            bad_id, experts = counts[source, piece, BAD_ID], counts.shape[2] - HEADER - ranks
            fault = Fault(Problem.BAD_ID, placing.layer, source, bad_id, experts)
        if stranger is not None:
            fault = Fault(Problem.OUT_OF_STEP, placing.layer, placing.rank, stranger, 0)
        if fault and entered and not alarm.fault[0]:
            alarm.fault[:] = np.clip(fault, 1 - 2**31, 2**31 - 1)
            if alarm.failed is not None:
                alarm.failed[0] = 1

    def dispatch(
        self,
        stream: Stream,
        gate: Gate,
        tokens: Rows,
        routes: Tensor,
        targets: Places,
        experts_per_rank: int,
        in_flight: int = 0,
    ) -> None:
        with stream.use():
            for rank, target in enumerate(targets.rows):
                if target is None or not _healthy(gate):
                    continue
                first = (
                    _first_row(targets.early, rank) if targets.early else int(targets.first[rank])
                )
                if first is None or first < 0:
                    continue
                chosen, slots = _slots(routes, rank, first)
                if targets.pieces:
                    slots += slots.new_tensor(targets.pieces[1])[chosen // targets.pieces[0]]
                sent = tokens[chosen]
                target.x[slots] = sent.x
                if sent.ids is not None and sent.weights is not None:
                    assert target.ids is not None and target.weights is not None
                    local = sent.ids - rank * experts_per_rank
                    theirs = (local >= 0) & (local < experts_per_rank)
                    target.ids[slots] = torch.where(theirs, local, -1).int()
                    target.weights[slots] = torch.where(theirs, sent.weights, 0)
        _leave(gate)

    def copy(
        self,
        stream: Stream,
        gate: Gate,
        source: Rows,
        target: Rows,
        *,
        span: Tensor | None = None,
        reads_in_flight: int = 0,
        writes_in_flight: int = 0,
    ) -> None:
        with stream.use():
            if span is not None:
                source, target = source[slice(*span.tolist())], target[slice(*span.tolist())]
            for to, part in zip(target.tensors(), source.tensors(), strict=True):
                to.copy_(part)
            if not _healthy(gate):
                _poison(target)
        _leave(gate)

    def combine(
        self,
        stream: Stream,
        gate: Gate,
        out: Rows,
        routes: Tensor,
        sources: Places,
        in_flight: int = 0,
    ) -> None:
        with stream.use():
            wide = torch.promote_types(out.x.dtype, torch.float32)
            totals = [torch.zeros_like(part, dtype=wide) for part in out.tensors()]
            for rank, source in enumerate(sources.rows if _healthy(gate) else ()):
                assert source is not None
                chosen, slots = _slots(routes, rank, int(sources.first[rank]))
                for total, part in zip(totals, source[slots].tensors(), strict=True):
                    total[chosen] += part
            for part, total in zip(out.tensors(), totals, strict=True):
                part.copy_(total)
            if not _healthy(gate):
                _poison(out)
        _leave(gate)
