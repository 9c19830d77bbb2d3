"""Who sends which rows where, worked out from the counts of all ranks.

A call's tokens are cut into chunks, which the scheduler overlaps, and a chunk into pieces, so
that a slow link can receive one piece while it sends the next. The rows that a rank receives lie
chunk after chunk. Inside a chunk come the other ranks' rows, by piece, then by rank, then in token
order; and last the rank's own, which never cross the link.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from overlap.errors import InputError

Counts = NDArray[np.int64]

#: A piece's report: its tokens, a bad expert id or 0, rows for each rank, picks of each expert.
TOKENS, BAD_ID, HEADER = 0, 1, 2


def report_width(ranks: int, experts: int) -> int:
    """The numbers in one piece's report."""
    return HEADER + ranks + experts


@dataclass(frozen=True, slots=True)
class Piece:
    """What one launch of a kernel moves. The lists have an entry for each rank."""

    #: This rank's tokens.
    tokens: slice
    #: Rows that go to each rank, and where among that rank's rows they start.
    sent: list[int]
    first: list[int] | Tensor
    #: Rows that come from each rank, and where those from the other ranks lie here.
    received: list[int]
    remote: slice
    #: With a fixed capacity: where in `remote` they really start and stop, on the device.
    span: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """A micro-batch inside one call."""

    pieces: list[Piece]
    #: The rows that this rank receives.
    rows: slice
    #: How often each local expert is picked by them; None if the host has not waited to see.
    picks: list[int] | None


@dataclass(frozen=True, slots=True)
class Plan:
    """One call's routes. Its forward and backward exchanges all follow the same plan."""

    #: [tokens, fanout, 2]: a token's ranks, in order, each with its slot in the token's piece.
    routes: Tensor
    chunks: list[Chunk]
    top_k: int
    experts_per_rank: int
    #: The rows of the busiest rank. Every rank knows it, so all grow their buffers together.
    most_rows: int
    #: Raises for bad ids, if the plan was made before they were checked. Call it last.
    confirm: Callable[[], None] = lambda: None
    #: [2, ranks]: the rows that a dispatch sends to each other rank, and brings from it.
    traffic: Counts | None = None
    #: With a fixed capacity: the most picks of a chunk. Some rows then have none.
    room: int | None = None

    @property
    def tokens(self) -> int:
        """How many tokens this rank brought."""
        return self.routes.shape[0]

    @property
    def rows(self) -> int:
        """How many rows this rank receives."""
        return self.chunks[-1].rows.stop


def cut(tokens: int, chunks: int, pieces: int, least: int) -> list[int]:
    """The bounds of `pieces` pieces in each of `chunks` chunks.

    Both are even. A chunk is cut only into pieces of `least` tokens or more; the rest are empty.
    """
    bounds = [0]
    for start, stop in pairwise(tokens * chunk // chunks for chunk in range(chunks + 1)):
        size = -(-(stop - start) // max(1, min(pieces, (stop - start) // least)))
        bounds += [min(start + size * (piece + 1), stop) for piece in range(pieces)]
    return bounds


def lay_out(
    routes: Tensor, reports: Counts, *, rank: int, ranks: int, chunks: int, top_k: int
) -> Plan:
    """Make the plan from the reports, [reporters, pieces, width].

    One reporter for several ranks is a mirror: what it sends to rank j comes back from rank j.
    """
    reporters, pieces, width = reports.shape
    experts = width - HEADER - ranks
    local = experts // ranks

    counts = reports[:, :, HEADER : HEADER + ranks]  # [source, piece, target]
    sent = counts[rank]
    picks = reports[:, :, HEADER + ranks :].reshape(reporters, chunks, -1, ranks, local)
    if reporters == ranks:
        mine = picks[:, :, :, rank].sum((0, 2))
    else:
        mine = picks.sum((0, 2, 3))
        counts = sent.T[:, :, None]

    targets = np.arange(reporters)
    remote = counts.copy()
    own = remote[targets, :, targets].T  # [piece, target]
    remote[targets, :, targets] = 0
    # For each target, a chunk is a run for each piece's remote rows, then one for its own.
    runs = np.stack([remote.sum(0), own]).reshape(2, chunks, -1, reporters).swapaxes(0, 1)
    stops = runs.reshape(-1, reporters).cumsum(0).reshape(runs.shape)
    remote_start, own_start = (stops - runs).swapaxes(0, 1).reshape(2, pieces, reporters)

    starts = remote_start + remote.cumsum(0) - remote  # [source, piece, target]
    starts[targets, :, targets] = own_start.T
    first = starts[rank] if reporters == ranks else starts[:, :, 0].T

    bounds = [0, *reports[rank, :, TOKENS].cumsum().tolist()]
    remote_rows = zip(
        remote_start[:, rank].tolist(), stops[:, 0, :, rank].ravel().tolist(), strict=True
    )
    every_piece = [
        Piece(slice(*tokens), out, at, back, slice(*rows))
        for tokens, out, at, back, rows in zip(
            pairwise(bounds),
            sent.tolist(),
            first.tolist(),
            counts[:, :, rank].T.tolist(),
            remote_rows,
            strict=True,
        )
    ]
    # Pieces fill from the front, so those in which no rank has a token come last.
    used = reports[:, :, TOKENS].any(0).reshape(chunks, -1).sum(1).tolist()
    used[0] = max(used[0], 1)  # it may have been sent already
    chunk_bounds = [0, *stops[:, 1, -1, rank].tolist()]
    each = pieces // chunks
    traffic = np.stack([sent.sum(0), counts[:, :, rank].sum(1)])
    traffic[:, rank] = 0
    return Plan(
        routes,
        [
            Chunk(every_piece[c * each : c * each + used[c]], slice(*rows), mine[c].tolist())
            for c, rows in enumerate(pairwise(chunk_bounds))
        ],
        top_k,
        local,
        int(stops[-1, 1, -1].max()),
        traffic=traffic,
    )


def refuse_bad_ids(reports: Counts, experts: int, ranks: Sequence[int]) -> None:
    """Every rank sees every report, so all raise alike. `ranks` are the reporters' names."""
    bad_ids = reports[:, :, BAD_ID]
    if bad_ids.any():
        reporter, piece = np.argwhere(bad_ids)[0]
        raise InputError(bad_id_message(bad_ids[reporter, piece], ranks[reporter], experts))


def bad_id_message(bad_id: int, rank: int, experts: int) -> str:
    """What to say of an id that is no expert's."""
    return (
        f"expert id {bad_id} on rank {rank} is out of range: ids run from 0 to {experts - 1}, and "
        "-1 means no pick"
    )
