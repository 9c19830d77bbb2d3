"""Where a call's rows lie, for a mover that takes its addresses and sizes from the host."""

from typing import NamedTuple, Self

import numpy as np

from overlap.a2a.counts import Counts


class Run(NamedTuple):
    """Rows that lie together both in a tensor of this rank's and in one rank's shared buffer."""

    rank: int
    here: int
    there: int
    rows: int


class Runs(NamedTuple):
    """For each piece. No run is empty."""

    #: This rank's tokens. Here they are packed piece after piece, each round the ring of ranks.
    sent: list[list[Run]]
    #: The rows that have come into this rank's own buffer.
    arrived: list[list[Run]]
    packed_rows: int

    @classmethod
    def of(cls, rows: Counts, rank: int) -> Self:
        """`rows[target, distance, piece]` go to `target` from the rank that far below it."""
        distances = np.arange(len(rows))
        targets, totals = (rank + distances) % len(rows), rows.sum(1)
        starts = totals.cumsum(1) - totals
        mine = rows[targets, distances].T
        there = (starts[targets] + (rows.cumsum(1) - rows)[targets, distances]).T
        here = mine.cumsum().reshape(mine.shape) - mine
        pieces = np.stack(np.broadcast_arrays(targets, here, there, mine), 2).tolist()
        own = zip(starts[rank].tolist(), totals[rank].tolist(), strict=True)
        return cls(
            [[Run(*run) for run in piece if run[-1]] for piece in pieces],
            [[Run(rank, first, first, count)] * (count > 0) for first, count in own],
            int(mine.sum()),
        )
