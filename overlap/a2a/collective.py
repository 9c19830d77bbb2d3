"""Rows go through NCCL or gloo, between our own pack and reduce steps."""

import time
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.capacity import overflow_in
from overlap.a2a.counters import Counters
from overlap.a2a.network import Network
from overlap.a2a.ops import OPEN, Gate, Ops, Places
from overlap.a2a.plan import Counts, Piece, Plan
from overlap.a2a.rows import Format, Rows
from overlap.a2a.tag import Tag, require_same
from overlap.a2a.transport import Combine, Dispatch, Hop, Request, Transport
from overlap.cuda import Stream
from overlap.distributed.group import Group
from overlap.errors import ExchangeError
from overlap.sm_partition import Lanes


class CollectiveTransport(Hop):
    """Packing, the collective and the sum take turns on one stream, each on all of its `sms`."""

    name = "collective"

    def __init__(
        self, ops: Ops, device: torch.device, group: Group, counters: Counters, sms: int
    ) -> None:
        super().__init__(ops, device, group, counters)
        self.network = Network(group, device, sms)
        #: An aborted collective leaves anything behind. A kernel with this gate then poisons it.
        self.guard = Gate(failed=self.health.flag.view(np.uint32))
        self._waited_microseconds = 0

    def _to_device(self, values: Tensor) -> Tensor:
        if values.device == self.device:
            return values
        return values.pin_memory().to(self.device, non_blocking=True)

    def _announce(self, tag: Tag, stream: Stream) -> None:
        """Exchange tags. On a GPU the host does not wait: it compares them when they are there.

        They carry how long the last plan took. All ranks finished it together, so the difference
        between two of those times is how long one waited for the other.
        """
        mine = torch.tensor([*tag, self._waited_microseconds], device="cpu")
        self._waited_microseconds = 0

        def compare() -> None:
            tags, waits = everyone.numpy()[:, :-1], everyone.numpy()[:, -1]
            for rank in np.flatnonzero((tags != tag).any(1)):
                require_same(self.members[self.rank], tag, self.members[rank], tags[rank].tolist())
            self.counters.add_waits(self.members, (waits[self.rank] - waits).clip(0) / 1e6)

        with self.network.communicating(tag, stream, then=compare):
            everyone = self.network.gather(self._to_device(mine)).to("cpu", non_blocking=True)

    def plan(self, request: Request) -> Plan:
        routes, bounds = self.cut(request)
        reports = self.share(self.report(request, routes, bounds), request)
        chunks, factor = request.chunks_in(reports), request.capacity_factor
        plan, reports = (
            self.lay_out(routes, reports, request, chunks),
            request.of_chunks(reports, chunks),
        )
        if factor and (
            fault := overflow_in(reports, factor, plan.top_k, chunks, request.tag.layer)
        ):
            raise ExchangeError(fault.describe(self.members))
        return plan

    def share(self, mine: Tensor, request: Request) -> Counts:
        tag, stream, start = request.tag, request.stream, time.monotonic()
        ready = stream.record()
        if request.meanwhile is not None and request.lanes is not None:
            # NCCL would hold the caller's stream back behind the other micro-batch's rows.
            stream = request.lanes.outer_hop.comm
            stream.wait(ready)
        self._announce(tag, stream)
        with self.network.communicating(tag, stream):
            everyone = self.network.gather(self._to_device(mine)).to("cpu", non_blocking=True)
        arrived, waited = stream.record(), time.monotonic() - start
        if request.meanwhile is not None:
            request.meanwhile()
        if ready is not None and arrived is not None:
            ready.synchronize()
            start = time.monotonic()
            arrived.synchronize()
            waited = time.monotonic() - start
        self._waited_microseconds = int(waited * 1e6)
        self.raise_if_failed()
        return everyone.numpy()

    def swap(
        self, out: Rows, rows: Rows, outgoing: list[int], incoming: list[int], tag: Tag, on: Stream
    ) -> None:
        """Queue the all-to-all of a piece's rows."""
        with self.network.communicating(tag, on):
            self.network.swap(out, rows, outgoing, incoming)
        if out.ids is not None and len(out):
            # Ids become addresses, so after a failure this turns them into no picks.
            self.ops.copy(on, self.guard, Rows(out.ids), Rows(out.ids))

    def dispatch(self, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag) -> Dispatch:
        self._announce(tag, lanes.comm)
        self.count(plan, Format.of(tokens, plan.top_k))
        return _Dispatch(self, plan, lanes, tokens, tag)

    def combine(
        self, plan: Plan, lanes: Lanes, row: Format, tag: Tag, rows: Rows | None = None
    ) -> Combine:
        """`rows`, if given, are where the results will be written."""
        self._announce(tag, lanes.comm)
        self.count(plan, row, back=True)
        rows = row.empty(plan.rows, self.device) if rows is None else rows
        return _Combine(self, plan, lanes, rows, tag)

    def look(self) -> None:
        self.network.look()

    def close(self) -> None:
        self.network.close()


class _Packed:
    """Scratch for the remote rows of one piece of this rank's tokens, rank after rank."""

    def __init__(self, transport: Transport, plan: Plan, row: Format) -> None:
        self._rank = transport.rank
        pieces = [piece for chunk in plan.chunks for piece in chunk.pieces]
        most = max((sum(self.remote(piece.sent)) for piece in pieces), default=0)
        self._rows = row.empty(most, transport.device)

    def remote(self, counts: list[int]) -> list[int]:
        return [0 if rank == self._rank else count for rank, count in enumerate(counts)]

    def rows(self, piece: Piece) -> Rows:
        return self._rows[: sum(self.remote(piece.sent))]

    def places(self, piece: Piece, own: Rows | None) -> Places:
        rows: list[Rows | None] = [self._rows] * len(piece.sent)
        first = [0, *accumulate(self.remote(piece.sent))][:-1]
        rows[self._rank], first[self._rank] = own, int(piece.first[self._rank])
        return Places(rows, first)


class _Dispatch(Dispatch):
    transport: CollectiveTransport

    def __init__(
        self, transport: CollectiveTransport, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag
    ) -> None:
        super().__init__(transport, plan, lanes, tokens)
        row = Format.of(tokens, plan.top_k)
        self.rows = row.empty(plan.rows, transport.device)
        self._packed, self._tag = _Packed(transport, plan, row), tag

    def send(self, chunk: int) -> None:
        packed, stream = self._packed, self.lanes.comm
        for piece in self.plan.chunks[chunk].pieces:
            self.transport.ops.dispatch(
                stream,
                OPEN,
                self.tokens[piece.tokens],
                self.plan.routes[piece.tokens],
                packed.places(piece, own=None),
                self.plan.experts_per_rank,
            )
            outgoing, incoming = packed.remote(piece.sent), packed.remote(piece.received)
            self.transport.swap(
                self.rows[piece.remote], packed.rows(piece), outgoing, incoming, self._tag, stream
            )


class _Combine(Combine):
    def __init__(
        self, transport: CollectiveTransport, plan: Plan, lanes: Lanes, rows: Rows, tag: Tag
    ) -> None:
        super().__init__(plan, lanes)
        self.rows, row = rows, Format.of(rows, plan.top_k)
        self.result = row.empty(plan.tokens, transport.device)
        self._transport, self._packed, self._tag = transport, _Packed(transport, plan, row), tag

    def receive(self, chunk: int) -> None:
        packed, stream = self._packed, self.lanes.comm
        for piece in self.plan.chunks[chunk].pieces:
            outgoing, incoming = packed.remote(piece.received), packed.remote(piece.sent)
            self._transport.swap(
                packed.rows(piece), self.rows[piece.remote], outgoing, incoming, self._tag, stream
            )
            self._transport.ops.combine(
                stream,
                self._transport.guard,
                self.result[piece.tokens],
                self.plan.routes[piece.tokens],
                packed.places(piece, own=self.rows),
            )
