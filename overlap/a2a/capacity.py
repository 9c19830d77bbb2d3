"""Calls whose sizes are fixed before their picks are known, so that the host need not wait.

Each chunk gets a run of rows of a fixed length, filled from the front as in `plan`. The rest of
the run has no picks. `ops/lay_out.cu` works the places out from the counts, on the device.
"""

from collections.abc import Sequence
from enum import IntEnum
from fractions import Fraction
from itertools import pairwise
from math import ceil
from typing import NamedTuple, Self

from torch import Tensor

from overlap.a2a.plan import HEADER, TOKENS, Chunk, Counts, Piece, Plan, bad_id_message

#: Loads swing most in small chunks, so a chunk has room for this many tokens' picks at least.
_LEAST_CHUNK_TOKENS = 1024


class Capacity(NamedTuple):
    """What each rank has room for."""

    picks: int
    chunk_picks: int
    chunk_rows: int

    @classmethod
    def of(cls, factor: float, tokens: Sequence[int], top_k: int, chunks: int) -> Self:
        """For ranks that bring these numbers of tokens."""
        share = min(Fraction(str(factor)) / len(tokens), Fraction(1))
        picks = ceil(share * sum(tokens) * top_k)
        in_chunk = sum(-(-count // chunks) for count in tokens)
        wanted = max(ceil(share * in_chunk * top_k), _LEAST_CHUNK_TOKENS * top_k)
        chunk_picks = min(wanted, picks, in_chunk * top_k)
        return cls(picks, chunk_picks, min(chunk_picks, in_chunk))


class Problem(IntEnum):
    """As in `fault.cuh`."""

    NONE = 0
    BAD_ID = 1
    FULL = 2
    CHUNK_FULL = 3
    STUCK = 4
    OUT_OF_STEP = 5


class Fault(NamedTuple):
    """What a kernel has found wrong. `rank` counts within the transport."""

    problem: int
    layer: int
    rank: int
    found: int
    limit: int

    def describe(self, members: Sequence[int]) -> str:
        """The error's text."""
        rank = members[self.rank]
        if self.problem == Problem.BAD_ID:
            return f"in layer {self.layer}, {bad_id_message(self.found, rank, self.limit)}"
        if self.problem == Problem.STUCK:
            return f"a kernel of rank {rank} gave up waiting for the other ranks"
        if self.problem == Problem.OUT_OF_STEP:
            return (
                f"the ranks are out of step: rank {rank} is at a call of layer {self.layer}, but "
                f"rank {members[self.found]} is at another. Every rank must make the same calls, "
                "and replay the same graphs, in the same order"
            )
        in_chunk = self.problem == Problem.CHUNK_FULL
        advice = "raise capacity_factor" + ", or use fewer chunks" * in_chunk
        return (
            f"in layer {self.layer}, the experts of rank {rank} need {self.found} rows"
            f"{' for one chunk' * in_chunk}, but capacity_factor holds {self.limit}: each pick is "
            f"a row. No token is dropped, so the step is void: {advice}"
        )


def overflow(picks: Counts, capacity: Capacity, layer: int) -> Fault | None:
    """The first rank that has no room for its `picks`, [chunks, ranks]."""
    for rank, each in enumerate(picks.T):
        if each.sum() > capacity.picks:
            return Fault(Problem.FULL, layer, rank, int(each.sum()), capacity.picks)
        if each.max() > capacity.chunk_picks:
            return Fault(Problem.CHUNK_FULL, layer, rank, int(each.max()), capacity.chunk_picks)
    return None


def picks_by_rank(reports: Counts, ranks: int, chunks: int) -> Counts:
    """[chunks, ranks]. In a mirror, every rank gets as many as it makes."""
    picks = reports[:, :, HEADER + ranks :].sum(0)
    picks = picks.reshape(chunks, -1, ranks, picks.shape[1] // ranks).sum((1, 3))
    return picks if len(reports) == ranks else picks.sum(1, keepdims=True).repeat(ranks, 1)


def overflow_in(
    reports: Counts, factor: float, top_k: int, chunks: int, layer: int
) -> Fault | None:
    """For a transport whose host has every rank's reports anyway."""
    capacity = Capacity.of(factor, reports[:, :, TOKENS].sum(1).tolist(), top_k, chunks)
    return overflow(picks_by_rank(reports, len(reports), chunks), capacity, layer)


class Layout(NamedTuple):
    """What the host would know of each piece, in int32 on the device."""

    #: [pieces, ranks]: `Piece.first`, or -1 where there is no room.
    first: Tensor
    #: [pieces, 2]: where the other ranks' rows start and stop, counted in the chunk.
    remote: Tensor


def fixed_plan(
    routes: Tensor,
    layout: Layout,
    bounds: list[int],
    capacity: Capacity,
    *,
    chunks: int,
    top_k: int,
    experts_per_rank: int,
) -> Plan:
    """A piece's `sent` and `remote` are then only bounds."""
    ranks, size = layout.first.shape[1], capacity.chunk_rows
    runs = [slice(chunk * size, (chunk + 1) * size) for chunk in range(chunks)]
    each = len(layout.first) // chunks
    pieces = [
        Piece(slice(start, stop), [stop - start] * ranks, first, [], runs[number // each], span)
        for number, ((start, stop), first, span) in enumerate(
            zip(pairwise(bounds), *layout, strict=True)
        )
    ]
    every = [Chunk(pieces[c * each : (c + 1) * each], run, None) for c, run in enumerate(runs)]
    return Plan(routes, every, top_k, experts_per_rank, chunks * size, room=capacity.chunk_picks)
