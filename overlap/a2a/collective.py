"""The staged transport whose mover is NCCL or gloo, between our own pack and sum kernels.

A collective takes its sizes from the host. So here the host waits for the counts before any row
leaves, and each piece's kernels are plans of their own, between the collectives. A chunk is one
piece.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from overlap.a2a.counters import Counters
from overlap.a2a.counts import (
    ROWS,
    Arrivals,
    Cut,
    blocks_for,
    even_bounds,
    find_bad_id,
    refuse_bad_id,
)
from overlap.a2a.faults import NO_RECORD, Fault, Problem
from overlap.a2a.handle import Counting, Exchange, Handle, Request
from overlap.a2a.header import Header
from overlap.a2a.meeting import compare_posts
from overlap.a2a.network import Network
from overlap.a2a.ops import Ops, Transfer
from overlap.a2a.packing import Packing
from overlap.a2a.rows import Format, Rows
from overlap.a2a.transport import Hop, Lowering
from overlap.config import RuntimeConfig
from overlap.cuda import FRAME, Plan, Stream, bucket
from overlap.distributed import Group
from overlap.errors import ExchangeError
from overlap.sm_partition import Lanes, nccl_blocks


@dataclass(slots=True)
class CollectiveHandle(Handle):
    """With the sizes of each collective."""

    #: For each piece and rank: the rows that go there and that come from there. None stay at home.
    sent: list[list[int]] = field(default_factory=list)
    received: list[list[int]] = field(default_factory=list)
    #: On their way to the host: the ranks' tokens, this rank's records, and the others' for it.
    pending: tuple[Tensor, ...] = ()
    marks: tuple[torch.cuda.Event | None, torch.cuda.Event | None] = (None, None)


class CollectiveExchange(Exchange):
    """With scratch for one piece of this rank's tokens, rank after rank, in each direction."""

    handle: CollectiveHandle
    packed: Rows
    returned: Rows
    #: How many chunks have left.
    chunks_sent = 0


class CollectiveTransport(Packing, Hop):
    """Packing, the collective and the sum take turns on one stream, each on all of its `sms`.

    With `to_self`, a piece's received rows are followed by the rank's own. One that `relays` has
    that set, and leaves the results to the next hop.
    """

    name = "collective"
    counts_by_collective = True
    _exchange = CollectiveExchange

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        group: Group,
        counters: Counters,
        sms: int,
        *,
        relays: bool = False,
    ) -> None:
        super().__init__(ops, device, group.health, group.members, group.rank, counters)
        self._group, self._relays = group, relays
        #: By NCCL's number of blocks, which is fixed when a communicator is made. There are six.
        self._networks: dict[int, Network] = {}
        self.network = self._network_for(sms)
        self.to_self = relays
        self._waited_microseconds = 0

    def _network_for(self, sms: int) -> Network:
        blocks = nccl_blocks(sms) if sms else 0
        if blocks not in self._networks:
            self._networks[blocks] = Network(self._group, self.device, sms)
        return self._networks[blocks]

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        self.network = self._network_for((lanes.between_nodes if self._relays else lanes.comm).sms)

    def _lower_count(self, cut: Cut, stream: Stream) -> Plan:
        plan = Plan(self.device)
        plan.follow(stream, Stream.of_caller(self.device))
        self.ops.count(plan, stream, self._planning, NO_RECORD, cut, FRAME)
        return plan

    def _lower_place(self, cut: Cut, stream: Stream) -> Plan:
        plan, counting = Plan(self.device), FRAME.counting
        self.ops.place(
            plan,
            stream,
            self._planning,
            NO_RECORD,
            cut,
            counting,
            FRAME.routes,
            None,
            counting.counts,
        )
        plan.follow(Stream.of_caller(self.device), stream)
        return plan

    def _to_device(self, values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        pinned = self.device.type == "cuda"
        on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=pinned)
        return on_host.to(self.device, non_blocking=True)

    def _post(self, header: Header, stream: Stream, numbers: Sequence[int] = ()) -> Tensor:
        """Exchange headers, with up to three numbers. The host compares them when they come."""
        mine = [*header, self._waited_microseconds, *numbers, *[0] * (3 - len(numbers))]
        self._waited_microseconds, width = 0, len(header)

        def compare() -> None:
            compare_posts(header, everyone.numpy(), self.members, self.rank, self.counters)

        with self.network.communicating(header, stream.resolved(), then=compare):
            everyone = self.network.gather(self._to_device(mine)).to("cpu", non_blocking=True)
        return everyone[:, width + 1 : width + 1 + len(numbers)]

    def gather(self, request: Request, numbers: Sequence[int]) -> Sequence[Sequence[int]]:
        everyone = self._post(request.header, request.stream, numbers)
        request.stream.resolved().synchronize()
        self.raise_if_failed()
        return everyone.tolist()

    def _count(self, handle: Handle, request: Request, pieces: int) -> Counting:
        header, ids = request.header, request.tokens.ids
        assert ids is not None
        blocks = blocks_for(len(ids), pieces)
        sizes = (header.top_k, header.experts, self.ranks, self.rank, pieces, blocks)
        cut = Cut(*sizes, request.by_expert, packed=True)
        handle.bounds = request.bounds or even_bounds(len(ids), pieces)
        counts = ids.new_empty((self.ranks, pieces, cut.width))
        handle.counting = counting = Counting(cut, ids, handle.bounds, header.layer, counts)
        handle.routes = counting.allocate()
        self._run(counting, self._lower_count, cut, request.stream)
        return counting

    def begin(self, request: Request) -> Handle:
        """Counts as many pieces as the call may get: the ranks' sizes come with the counts."""
        header, stream, tokens = request.header, request.stream.resolved(), len(request.tokens)
        handle, start = CollectiveHandle(header, tokens, request.most_chunks, []), time.monotonic()
        mine, ones = self._count(handle, request, request.most_chunks).counts, [1] * self.ranks
        assert mine is not None
        ready = stream.record()
        sizes = self._post(header, stream, (tokens,))
        with self.network.communicating(header, stream):
            theirs = torch.empty_like(mine)
            self.network.swap(Rows(theirs), Rows(mine), ones, ones)
            handle.pending = (sizes, *(t.to("cpu", non_blocking=True) for t in (mine, theirs)))
        handle.marks = ready, stream.record()
        self._waited_microseconds = int((time.monotonic() - start) * 1e6)
        return handle

    def read_counts(self, handle: CollectiveHandle) -> tuple[int, int, int]:
        """Wait for them. Returns the most tokens of any rank, and `find_bad_id`'s two numbers."""
        ready, arrived = handle.marks
        if ready is not None and arrived is not None:
            ready.synchronize()
            start = time.monotonic()
            arrived.synchronize()
            self._waited_microseconds = int((time.monotonic() - start) * 1e6)
        self.raise_if_failed()
        sizes, _, theirs = (part.numpy() for part in handle.pending)
        return int(sizes.max()), *find_bad_id(theirs, self.members)

    def place(self, handle: CollectiveHandle, request: Request, most_tokens: int) -> None:
        """Settle the call's chunks and sizes, and queue the placing of its rows."""
        chunks, rank, header = len(request.shares_for(most_tokens)), self.rank, request.header
        sizes, *records = (part.numpy() for part in handle.pending)
        mine, theirs = (r.reshape(self.ranks, chunks, -1, r.shape[2]).sum(2) for r in records)
        arrivals = Arrivals.of(theirs, None if self.to_self else rank, chunks)
        if request.capacity_factor:
            tokens = sizes[:, 0].tolist()
            room = request.capacity_for(tokens)
            if (need := sum(arrivals.picks)) > room:
                fault = Fault(Problem.FULL, header.layer, rank, need, room)
                raise ExchangeError(fault.describe(self.members))
        sent, received = mine[:, :, ROWS], theirs[:, :, ROWS]
        sent[rank] = received[rank] = 0
        handle.sent, handle.received, handle.pending = sent.T.tolist(), received.T.tolist(), ()
        handle.traffic = self.counters.traffic(self.members, sent.sum(1), received.sum(1))
        handle.most_tokens, handle.starts = (
            most_tokens,
            self._to_device(arrivals.starts, torch.int32),
        )
        handle.fit(arrivals)
        handle.computed = 0 if self._relays else handle.picks

        counting = (
            handle.counting if chunks == handle.chunks else self._count(handle, request, chunks)
        )
        assert counting is not None
        handle.chunks = chunks
        self._run(handle, self._lower_place, counting.cut, request.stream)

    def agree(self, handle: Handle, request: Request) -> None:
        assert isinstance(handle, CollectiveHandle)
        most_tokens, *bad_id = self.read_counts(handle)
        refuse_bad_id(*bad_id, request.header.experts)  # type: ignore[call-arg]
        self.place(handle, request, most_tokens)

    def scratch(self, handle: CollectiveHandle, row: Format) -> Rows:
        """Room for the rows of any one piece that go to other ranks."""
        return row.empty(max(map(sum, handle.sent)), self.device)

    def open(self, handle: Handle, *arguments: Any) -> Exchange:
        exchange = super().open(handle, *arguments)
        assert isinstance(exchange, CollectiveExchange)
        if (out := exchange.spec.out) is not None:
            exchange.packed = self.scratch(exchange.handle, out)
            exchange.received = out.empty(handle.rows, self.device)
        return exchange

    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        assert isinstance(exchange, CollectiveExchange)
        if (back := exchange.spec.back) is not None:
            exchange.returned = self.scratch(exchange.handle, back)
            exchange.sums = exchange.sums_at or back.empty(exchange.handle.tokens, self.device)
            if not self._relays:  # the next hop's sums are this one's results
                exchange.results = back.empty(exchange.handle.rows, self.device)

    def _piece(
        self, handle: CollectiveHandle, piece: int, packed: Rows, rows: Rows
    ) -> tuple[Transfer, list[Rows], Rows, Rows]:
        """Its kernel's job and places, and the rows here and there that the collective moves."""
        assert handle.arrivals is not None
        first, end = handle.arrivals.starts[piece : piece + 2]
        middle, header = first + sum(handle.received[piece]), handle.header
        places = [packed] * self.ranks
        places[self.rank] = rows[middle:end]
        job = Transfer(
            Format.of(packed, header.top_k), bucket(handle.tokens // handle.chunks), 0,
            self.ranks, -1 if self.to_self else self.rank, header.experts // self.ranks,
        )  # fmt: skip
        return job, places, packed[: sum(handle.sent[piece])], rows[first:middle]

    def send_piece(
        self,
        handle: CollectiveHandle,
        piece: int,
        tokens: Rows,
        packed: Rows,
        received: Rows,
        stream: Stream,
        header: Header,
    ) -> None:
        """Pack a piece of the `tokens`, and queue the all-to-all that brings the `received`."""
        job, targets, leaving, arriving = self._piece(handle, piece, packed, received)
        self._pack(handle, job, piece, tokens, targets, stream)
        with self.network.communicating(header, stream.resolved()):
            self.network.swap(arriving, leaving, handle.sent[piece], handle.received[piece])

    def _send(self, exchange: CollectiveExchange, stream: Stream, chunk: int) -> None:
        if chunk < exchange.chunks_sent:  # only the next hop has to send again
            return
        exchange.chunks_sent += 1
        if chunk == 0 and exchange.spec.cut is None:
            self._post(exchange.header, stream)
        if exchange.received is not None:
            rows = (exchange.tokens, exchange.packed, exchange.received)
            self.send_piece(exchange.handle, chunk, *rows, stream, exchange.header)

    def _combine(self, exchange: CollectiveExchange, stream: Stream, chunk: int) -> None:
        handle = exchange.handle
        assert exchange.results is not None
        job, sources, back, leaving = self._piece(
            handle, chunk, exchange.returned, exchange.results
        )
        with self.network.communicating(exchange.header, stream.resolved()):
            self.network.swap(back, leaving, handle.received[chunk], handle.sent[chunk])
        self._sum(handle, job, chunk, exchange.sums, sources, stream)

    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        return _Lowering(self, exchange, this)

    def look(self) -> None:
        self.network.look()

    def close(self) -> None:
        for network in self._networks.values():
            network.close()


class _Lowering(Lowering):
    def __init__(self, transport: CollectiveTransport, exchange: Exchange, this: Any) -> None:
        super().__init__(exchange.spec, exchange.lanes, this)
        self._transport = transport
        if transport._relays:
            self.sending = self.summing = exchange.lanes.between_nodes

    def send(self, plan: Plan, chunk: int) -> None:
        plan.call(self.sending, self._transport._send, self.this, self.sending, chunk)

    def combine(self, plan: Plan, chunk: int) -> None:
        if self.spec.back is not None:
            plan.call(self.summing, self._transport._combine, self.this, self.summing, chunk)
