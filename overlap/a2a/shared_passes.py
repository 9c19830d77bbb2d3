"""The dispatch and the combine of a `SharedTransport`: who raises which flag, on which stream."""

from collections import deque
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from overlap.a2a.control import Control, Flag
from overlap.a2a.ops import Early, Gate, Places
from overlap.a2a.plan import Plan
from overlap.a2a.rows import Format, Rows
from overlap.a2a.tag import Exchange, Tag
from overlap.a2a.throttle import UNSLOWED
from overlap.a2a.transport import Combine, Dispatch, Request
from overlap.cuda import Stream
from overlap.sm_partition import Lanes

if TYPE_CHECKING:
    from overlap.a2a.shared import SharedTransport


class _Handshake:
    """One pass over a box: a rank raises `filled` for each piece, and then `emptied`."""

    def __init__(self, control: Control, tag: Tag, filled: Flag, emptied: Flag) -> None:
        self._control, self._tag, self._filled, self._emptied = control, tag, filled, emptied
        self._last_pass: int | None = control.issued[filled]
        #: In a graph: the ends of this rank's fills, and the stream of one that has no mark yet.
        self._fills: deque[torch.cuda.Event | None] = deque()
        self._unmarked: Stream | None = None

    def wait_until_free(self, stream: Stream) -> None:
        if self._last_pass is not None:
            self._control.wait(stream, self._emptied, self._last_pass, self._filled)
            self._last_pass = None

    def _mark_fill(self) -> None:
        if self._unmarked is not None:
            self._fills.append(self._unmarked.record())
        self._unmarked = None

    def fill(self, stream: Stream, reads: Flag | None = None) -> Gate:
        """`reads` is the flag behind which there is something for the kernel to read."""
        self._mark_fill()
        self.wait_until_free(stream)
        self._unmarked = stream if self._control.captured else None
        return self._control.gate(
            self._tag, self._filled, self._emptied if reads is None else reads
        )

    def empty(self, stream: Stream) -> Gate:
        # A graph may run its branches in any order, and cannot see that this waits for our flag.
        self._mark_fill()
        if self._fills:
            stream.wait(self._fills.popleft())
        gate = self._control.gate(self._tag, self._emptied, self._filled)
        self._control.wait(stream, self._filled, gate.round, self._emptied, ahead=1)
        return gate


class EarlySend:
    """Queues a call's first piece, to go as soon as every rank's counts are there."""

    @torch.no_grad()
    def __init__(
        self,
        transport: "SharedTransport",
        request: Request,
        routes: Tensor,
        planned: torch.cuda.Event | None,
        counts: Tensor,
        inboxes: list[Rows],
    ) -> None:
        assert request.lanes is not None
        control, tag = transport.control, request.tag.then(Exchange.FORWARD_DISPATCH, request.row)
        self._ops, self._stream = transport.ops, transport.sending_stream(request.lanes)
        self._held, self._nothing = (request.tokens, routes), inboxes[0][:0]
        self.handshake = _Handshake(control, tag, Flag.SENT, Flag.COLLECTED)
        early = Early(counts, transport.rank, len(inboxes[0]))
        self._stream.wait(planned)
        control.wait(self._stream, Flag.PLANNED, control.issued[Flag.PLANNED], Flag.PLANNED)
        gate = self.handshake.fill(self._stream, Flag.PLANNED)
        transport.outward.start(self._stream)  # the dispatch, which knows the size, finishes it
        transport.ops.dispatch(
            self._stream,
            gate,
            request.tokens[: len(routes)],
            routes,
            Places(_with_own(inboxes, transport.rank, None), [0] * transport.ranks, early),
            tag.experts // transport.ranks,
            transport.writes_in_flight,
        )

    def drop(self) -> None:
        """End the round with its rows unread, as all ranks do after a bad id or before growing."""
        gate = self.handshake.empty(self._stream)
        self._ops.copy(self._stream, gate, self._nothing, self._nothing)
        self._stream.synchronize()


class SharedDispatch(Dispatch):
    """Pushes into the other ranks' inboxes, and empties its own."""

    transport: "SharedTransport"

    def __init__(
        self,
        transport: "SharedTransport",
        plan: Plan,
        lanes: Lanes,
        tokens: Rows,
        tag: Tag,
        inboxes: list[Rows],
        early: EarlySend | None,
    ) -> None:
        super().__init__(transport, plan, lanes, tokens)
        row = Format.of(tokens, plan.top_k)
        self.rows, self._row_bytes = row.empty(plan.rows, transport.device), row.bytes
        if plan.room is not None and self.rows.ids is not None:
            self.rows.ids.fill_(-1)
        self._inbox = inboxes[transport.rank]
        self._others = _with_own(inboxes, transport.rank, None)
        self._sent_early = early is not None
        # Emptying the inbox crosses the link only if the rows have stopped half way.
        self._emptying = lanes.receive if transport.staged else lanes.compute
        self._link = transport.inward if transport.staged else UNSLOWED
        self._in_flight = transport.reads_in_flight if transport.staged else 0
        self._handshake = (
            early.handshake
            if early
            else _Handshake(transport.control, tag, Flag.SENT, Flag.COLLECTED)
        )

    def send(self, chunk: int) -> None:
        transport = self.transport
        stream = transport.sending_stream(self.lanes)
        for piece in self.plan.chunks[chunk].pieces:
            if self._sent_early:
                self._sent_early = False
            else:
                gate = self._handshake.fill(stream)
                transport.outward.start(stream)
                transport.ops.dispatch(
                    stream,
                    gate,
                    self.tokens[piece.tokens],
                    self.plan.routes[piece.tokens],
                    Places(self._others, piece.first),
                    self.plan.experts_per_rank,
                    transport.writes_in_flight,
                )
            transport.outward.finish(stream, _remote(piece.sent, transport.rank) * self._row_bytes)

    def receive(self, chunk: int) -> None:
        if self.transport.staged:
            for piece in self.plan.chunks[chunk].pieces:
                self._empty_inbox(piece.remote, piece.span)

    def collect(self, chunk: int) -> None:
        super().collect(chunk)
        if not self.transport.staged:
            for piece in self.plan.chunks[chunk].pieces:
                self._empty_inbox(piece.remote, piece.span)

    def discard(self, chunk: int) -> None:
        if not self.transport.staged:
            for _ in self.plan.chunks[chunk].pieces:
                self._empty_inbox(slice(0, 0))

    def _empty_inbox(self, rows: slice, span: Tensor | None = None) -> None:
        stream, source, target = self._emptying, self._inbox[rows], self.rows[rows]
        gate = self._handshake.empty(stream)
        with self._link.carrying(stream, len(source) * self._row_bytes):
            self.transport.ops.copy(
                stream, gate, source, target, span=span, reads_in_flight=self._in_flight
            )


class SharedCombine(Combine):
    """Fills its own outbox, and pulls from all."""

    def __init__(
        self,
        transport: "SharedTransport",
        plan: Plan,
        lanes: Lanes,
        row: Format,
        tag: Tag,
        outboxes: list[Rows],
    ) -> None:
        super().__init__(plan, lanes)
        self._transport, self._outbox = transport, outboxes[transport.rank]
        self.rows = row.empty(plan.rows, transport.device) if transport.staged else self._outbox
        self.result = row.empty(plan.tokens, transport.device)
        self._row_bytes = row.bytes
        self._sources = _with_own(outboxes, transport.rank, self.rows)
        self._handshake = _Handshake(transport.control, tag, Flag.OFFERED, Flag.PULLED)
        self.summing = lanes.receive if transport.staged else lanes.comm
        self._filling = lanes.send if transport.staged else lanes.compute
        self._link = transport.outward if transport.staged else UNSLOWED

    def reserve(self, chunk: int) -> Rows:
        if not self._transport.staged:
            self._handshake.wait_until_free(self.lanes.compute)
        return super().reserve(chunk)

    def offer(self, chunk: int) -> None:
        if not self._transport.staged:
            # The rows are in place, so there is only the flag to release.
            for _ in self.plan.chunks[chunk].pieces:
                self._fill_outbox(slice(0, 0))

    def send(self, chunk: int) -> None:
        if self._transport.staged:
            for piece in self.plan.chunks[chunk].pieces:
                self._fill_outbox(piece.remote, piece.span)

    def _fill_outbox(self, rows: slice, span: Tensor | None = None) -> None:
        stream, source, target = self._filling, self.rows[rows], self._outbox[rows]
        gate, in_flight = self._handshake.fill(stream), self._transport.writes_in_flight
        with self._link.carrying(stream, len(source) * self._row_bytes):
            self._transport.ops.copy(
                stream, gate, source, target, span=span, writes_in_flight=in_flight
            )

    def receive(self, chunk: int) -> None:
        transport, stream = self._transport, self.summing
        for piece in self.plan.chunks[chunk].pieces:
            gate, size = self._handshake.empty(stream), _remote(piece.sent, transport.rank)
            with transport.inward.carrying(stream, size * self._row_bytes):
                transport.ops.combine(
                    stream,
                    gate,
                    self.result[piece.tokens],
                    self.plan.routes[piece.tokens],
                    Places(self._sources, piece.first),
                    transport.reads_in_flight,
                )


def _remote(counts: list[int], rank: int) -> int:
    return sum(counts) - counts[rank]


def _with_own(boxes: list[Rows], rank: int, own: Rows | None) -> list[Rows | None]:
    return [own if other == rank else box for other, box in enumerate(boxes)]
