"""The interface that all transports share.

Every method only queues work. Ranks call them in one order, and that order also works when each
call runs to its end before the next: so no way of sharing hardware queues can deadlock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from overlap.a2a import plan as planning
from overlap.a2a.capacity import Layout
from overlap.a2a.counters import Counters
from overlap.a2a.ops import OPEN, Ops, Places
from overlap.a2a.plan import TOKENS, Counts, Plan
from overlap.a2a.rows import Format, Rows
from overlap.a2a.tag import Tag
from overlap.cuda import Stream
from overlap.distributed.group import Group
from overlap.sm_partition import Lanes


@dataclass(frozen=True)
class Request:
    """A call to be planned."""

    #: With int64 ids.
    tokens: Rows
    tag: Tag
    chunks: int
    #: Where the planning runs.
    stream: Stream
    #: If given, the next pass is the dispatch of `tokens` on these lanes, and may start early.
    lanes: Lanes | None = None
    #: Whether the plan must say how often each expert is picked.
    counts: bool = True
    #: Called once the planning is queued and before the host waits for it, to queue other work.
    meanwhile: Callable[[], None] | None = None
    #: A rank holds this many times the mean number of picks; None is as many as come.
    capacity_factor: float | None = None
    #: If given, `chunks` is only this rank's, of at most so many. The call gets the most of any.
    most_chunks: int | None = None

    @property
    def ids(self) -> Tensor:
        """The picks, [tokens, top_k]."""
        assert self.tokens.ids is not None
        return self.tokens.ids

    @property
    def row(self) -> Format:
        """The tokens' format."""
        return Format.of(self.tokens, self.ids.shape[1])

    def chunks_in(self, reports: Counts) -> int:
        """The chunks that these ranks need. Each fills its own from the front."""
        if self.most_chunks is None:
            return self.chunks
        filled = reports[:, :, TOKENS].any(0).reshape(self.most_chunks, -1).any(1)
        return int(np.flatnonzero(filled).max(initial=0)) + 1

    def of_chunks(self, reports: Counts, chunks: int) -> Counts:
        """The reports of the first few."""
        return reports[:, : reports.shape[1] // (self.most_chunks or self.chunks) * chunks]


class Dispatch(ABC):
    """One pass of tokens to their experts' ranks. For each chunk: send, receive, collect."""

    #: All that this rank receives, in memory that outlives the pass.
    rows: Rows

    def __init__(self, transport: "Transport", plan: Plan, lanes: Lanes, tokens: Rows) -> None:
        self.transport, self.plan, self.lanes, self.tokens = transport, plan, lanes, tokens

    @abstractmethod
    def send(self, chunk: int) -> None:
        """On the comm lane: push the rows to the other ranks."""

    def receive(self, chunk: int) -> None:  # noqa: B027
        """On the comm lane: fetch the rows, if they have stopped half way."""

    def move(self, chunk: int) -> None:
        """All of a chunk's work on the comm lane."""
        self.send(chunk)
        self.receive(chunk)

    def discard(self, chunk: int) -> None:  # noqa: B027
        """In place of `collect`, to measure the link alone: wait for the rows and drop them."""

    def collect(self, chunk: int) -> None:
        """On the compute lane: complete the chunk's `rows` with the rank's own."""
        rank = self.transport.rank
        only_here = [self.rows if other == rank else None for other in range(self.transport.ranks)]
        pieces = [
            piece
            for piece in self.plan.chunks[chunk].pieces
            if piece.tokens.stop > piece.tokens.start
        ]
        if not any(piece.sent[rank] for piece in pieces):
            return
        if self.plan.room is None:  # the host knows every piece's place, so one launch will do
            head, firsts = pieces[0].tokens, [int(piece.first[rank]) for piece in pieces]
            each = Places(only_here, [0] * len(only_here), pieces=(head.stop - head.start, firsts))
            launches = [(slice(head.start, pieces[-1].tokens.stop), each)]
        else:
            launches = [(piece.tokens, Places(only_here, piece.first)) for piece in pieces]
        for tokens, places in launches:
            self.transport.ops.dispatch(
                self.lanes.compute,
                OPEN,
                self.tokens[tokens],
                self.plan.routes[tokens],
                places,
                self.plan.experts_per_rank,
            )


class Combine(ABC):
    """One pass of results back to their tokens. For each chunk: reserve, offer, send, receive."""

    #: The results that this rank offers, a row for each that it received.
    rows: Rows
    #: The sums, a row for each token.
    result: Rows

    def __init__(self, plan: Plan, lanes: Lanes) -> None:
        self.plan, self.lanes = plan, lanes
        #: The stream on which `receive` completes the `result`.
        self.summing = lanes.comm

    def reserve(self, chunk: int) -> Rows:
        """On the compute lane: where to write the chunk's results."""
        return self.rows[self.plan.chunks[chunk].rows]

    def offer(self, chunk: int) -> None:  # noqa: B027
        """On the compute lane: they are written."""

    def send(self, chunk: int) -> None:  # noqa: B027
        """On the comm lane: move them to where the other ranks can read them."""

    @abstractmethod
    def receive(self, chunk: int) -> None:
        """On the comm lane: read and sum this rank's tokens' rows."""

    def move(self, chunk: int) -> None:
        """All of a chunk's work on the comm lane."""
        self.send(chunk)
        self.receive(chunk)


class Transport(ABC):
    """Moves rows between `ranks` ranks. Passes allocate on the stream that is current."""

    name: str
    #: How many pieces a call is cut into, if it has fewer chunks.
    pieces = 1
    #: Fewer bytes of tokens than this cross the link faster than the host can queue them.
    least_piece_bytes = 6 * 2**20
    #: Whether rows stop half way, in host memory, so that it sends and receives at once.
    staged = False
    #: Whether it can plan a call of a fixed capacity with no wait for the device.
    plans_ahead = False

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        group: Group,
        counters: Counters,
        mirror: int | None = None,
    ) -> None:
        self.ops, self.device, self.health, self.counters = ops, device, group.health, counters
        #: The ranks' numbers in the world.
        self.members = list(range(mirror)) if mirror else group.members
        self.rank, self.ranks = group.rank, len(self.members)
        #: Why this transport was chosen.
        self.reason = ""

    @abstractmethod
    def plan(self, request: Request) -> Plan:
        """Route a call's tokens. This is its only wait on the host."""

    @abstractmethod
    def dispatch(self, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag) -> Dispatch:
        """Begin a dispatch. The one before it has been collected."""

    @abstractmethod
    def combine(self, plan: Plan, lanes: Lanes, row: Format, tag: Tag) -> Combine:
        """Begin a combine. The one before it has been queued to its end."""

    def look(self) -> None:  # noqa: B027
        """Tell `health` what this transport knows to have failed. Does not wait."""

    def raise_if_failed(self) -> None:
        """Raise the first failure that is known so far."""
        self.look()
        self.health.raise_if_failed()

    def empty_routes(self, tokens: int, request: Request) -> Tensor:
        """Room for the routes of this many tokens."""
        shape = (tokens, min(request.ids.shape[1], self.ranks), 2)
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    def cut(self, request: Request, most_tokens: int | None = None) -> tuple[Tensor, list[int]]:
        """Room for the routes, and the bounds of the pieces.

        Given the tokens of the rank that has most, it leaves out the pieces that none would fill.
        """
        tokens, row, chunks = len(request.tokens), request.row, request.chunks
        least = -(-self.least_piece_bytes // (row.hidden * row.dtype.itemsize))
        room = request.most_chunks or chunks
        pieces = self.pieces // room
        if most_tokens is not None:
            pieces = min(pieces, -(-most_tokens // chunks) // least)
        bounds = planning.cut(tokens, chunks, max(1, pieces), least)
        bounds += [tokens] * max(1, pieces) * (room - chunks)
        return self.empty_routes(tokens, request), bounds

    def empty_layout(self, pieces: int) -> Layout:
        """Room for what `Ops.lay_out` finds."""
        shapes = ((pieces, self.ranks), (pieces, 2))
        return Layout(*(torch.empty(s, dtype=torch.int32, device=self.device) for s in shapes))

    def report(self, request: Request, routes: Tensor, bounds: list[int]) -> Tensor:
        """Fill `routes` and return this rank's reports, on the device."""
        shape = (len(bounds) - 1, planning.report_width(self.ranks, request.tag.experts))
        reports = torch.empty(shape, dtype=torch.int64, device=self.device)
        self.ops.plan(request.stream, OPEN, request.ids, routes, reports, bounds, self.ranks)
        return reports

    def lay_out(self, routes: Tensor, reports: Counts, request: Request, chunks: int) -> Plan:
        """The plan that follows from every rank's reports for the first `chunks` chunks."""
        planning.refuse_bad_ids(reports, request.tag.experts, self.members)
        return planning.lay_out(
            routes,
            request.of_chunks(reports, chunks),
            rank=self.rank,
            ranks=self.ranks,
            chunks=chunks,
            top_k=request.ids.shape[1],
        )


class Hop(Transport):
    """A transport in which a row goes straight to its rank."""

    @abstractmethod
    def share(self, mine: Tensor, request: Request) -> Counts:
        """Every rank's [pieces, width] counts, on the host. It stands for a plan's exchange."""

    def count(self, plan: Plan, row: Format, *, back: bool = False) -> None:
        """Add a dispatch to the counters, or with `back` a combine."""
        if plan.traffic is None:  # the counts have stayed on the device
            return
        self.counters.add_bytes(self.members, *(plan.traffic * row.bytes)[:: -1 if back else 1])

    @abstractmethod
    def close(self) -> None:
        """Free what the transport holds. The lanes are idle. Needs no other rank to take part."""
