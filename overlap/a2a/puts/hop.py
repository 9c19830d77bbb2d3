"""The hop between nodes: our pack and sum kernels, with a port's puts between them.

Each channel has three signals. PICKS is put once in a call's first pass. ROWS and RESULTS are put
once for each chunk of every pass, also of one that only dispatches or only combines. That is all
the flow control there is:

- A rank's last RESULTS says that it has forwarded all its relayed rows. So a node that has ended a
  pass may put its next picks and rows at once.
- A rank's first ROWS says that it has ended the last pass, with all the results that came for it.
  So a relay that has had it from all may write its sums again, and put them.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.counters import Traffic
from overlap.a2a.counts import COLUMNS, ROWS, Cut, blocks_for, even_bounds, find_bad_id
from overlap.a2a.faults import NO_RECORD, ErrorRecord
from overlap.a2a.handle import Counting, Exchange, Handle, Request
from overlap.a2a.header import Header
from overlap.a2a.last_pass import LastPass
from overlap.a2a.ops import Transfer
from overlap.a2a.packing import Packing
from overlap.a2a.puts.meeting import RailMeeting
from overlap.a2a.puts.port import Port, Put, Slots, Tag
from overlap.a2a.puts.windows import Area, Areas, PickLayout, Windows, area_bytes, slot_rows
from overlap.a2a.rows import Format, Rows
from overlap.a2a.signals import CHANNELS
from overlap.a2a.transport import Hop, Lowering
from overlap.config import RuntimeConfig
from overlap.cuda import FRAME, Plan, Stream, bucket
from overlap.distributed import Group
from overlap.sm_partition import Lanes

_CPU = torch.device("cpu")
#: What a put carries that is only there for its signal.
_BARE = Format(torch.uint8, 16, 1)


class Signal(IntEnum):
    """Those of a channel."""

    PICKS = 0
    ROWS = 1
    RESULTS = 2

    def of(self, channel: int) -> int:
        """The port's number for it."""
        return channel * len(Signal) + self


SIGNALS = CHANNELS * len(Signal)


@dataclass(slots=True, kw_only=True)
class PutHandle(Handle):
    """Its `routes` count from the start of each slot."""

    slot_rows: int
    #: Those of all ranks of the expert group.
    group_tokens: int
    #: On the device, int32 [2, chunks, nodes]: the rows that go to each node, and come from each.
    sizes: Tensor
    #: Until the first pass has ended: the picks of the relay's tokens, whose ids count from the
    #: node's first expert; and the records of both ways, on their way to the host.
    words: Tensor | None = None
    records: Tensor | None = None
    #: Until that pass has begun: the end of the call's work on the stream that has counted.
    placed: torch.cuda.Event | None = None
    #: The arrival of the `records`.
    counted: torch.cuda.Event | None = None


class PutExchange(Exchange):
    """`received` and `results` are the relay's tokens and their sums."""

    handle: PutHandle
    areas: Areas
    #: How many chunks have left, and how many have been waited for. Only the next hop sends again.
    sent = awaited = 0


class _Placing(NamedTuple):
    counting: Counting
    routes: Tensor
    #: With no counts, each node's rows are numbered from 0.
    no_counts: Tensor


class PutHop(Packing):
    """Among the ranks of a rail. It feeds the `inner` hop.

    A relay's own tokens come after the others', or before them if it is alone on its node. That
    order decides the bits of the weight gradients, so it is the one that a collective gives.
    """

    name = "puts"
    _exchange = PutExchange

    def __init__(self, port: Port, rail: Group, meeting: RailMeeting, inner: Hop) -> None:
        super().__init__(
            inner.ops, port.device, port.health, port.members, port.node, inner.counters
        )
        self.port, self.windows, self._meeting = port, Windows(port, rail), meeting
        self._inner, own_first = inner, inner.ranks == 1
        nodes, me, device = range(self.ranks), self.rank, self.device

        def order(at: int) -> list[int]:
            return sorted(nodes, key=lambda node: (node == at) != own_first)

        here, there = [order(me).index(n) for n in nodes], [order(n).index(me) for n in nodes]
        self.by_node = Slots.of(device, nodes, [me] * self.ranks, nodes)
        self._outward = Slots.of(device, nodes, there, here)
        self._homeward = Slots.of(device, here, [me] * self.ranks, nodes)
        self._order = torch.tensor(order(me), device=device)
        self._numbers = torch.arange(self.ranks, dtype=torch.int32, device=device)
        self._last_pass = LastPass(device)

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        self.port.configure(config, lanes)

    def begin(self, request: Request) -> PutHandle:
        """Route a call, and swap its picks: the request's `x`, rows of words that start with ids.

        Under a `capacity_factor` the host reads no counts, so a kernel has to report a bad id.
        """
        header, ids, stream, nodes = request.header, request.tokens.ids, request.stream, self.ranks
        assert ids is not None
        picks, inner, rail = request.tokens.x, self._inner, self._meeting.meet(header, len(ids))
        longest, totals = zip(*inner.gather(request, (max(rail), sum(rail))), strict=True)
        most_tokens, errors = max(longest), inner.errors if request.capacity_factor else NO_RECORD
        self._last_pass.follow()
        chunks = len(request.shares_for(most_tokens))
        layout = PickLayout(nodes, chunks, slot_rows(most_tokens, chunks), picks.shape[1])
        areas = self.windows.reserve(request.channel, 2, layout.bytes)
        leaving, arriving = layout.slots(areas, Area.PACKED), layout.slots(areas, Area.RELAYED)

        sizes = (header.top_k, header.experts, nodes, self.rank, chunks)
        cut = Cut(*sizes, blocks_for(len(ids), chunks), False, packed=True, to_self=True)
        counts, bounds = ids.new_zeros((2, nodes, chunks, COLUMNS)), even_bounds(len(ids), chunks)
        counting = Counting(cut, ids, bounds, header.layer, counts[0])
        placing = _Placing(counting, counting.allocate(), counts[1])
        handle = PutHandle(
            header, most_tokens, chunks, bounds, placing.routes, None, counting, sized=True,
            slot_rows=layout.slot_rows, sizes=picks.new_empty((2, chunks, nodes)),
            group_tokens=sum(totals),
        )  # fmt: skip
        key = (cut, stream, errors is NO_RECORD)
        self._plans.get(key, self._lower_place, cut, stream, errors).run(placing)

        tag = Tag(arriving.tags, zlib.crc32(repr(tuple(header)).encode()), header.layer)
        signal, firsts = Signal.PICKS.of(request.channel), header.experts // nodes
        with stream.use():
            leaving.tags.fill_(tag.value)
            leaving.records.copy_(counts[0])
            leaving.words.fill_(-1)
            for chunk in range(chunks):
                slots = [Rows(words) for words in leaving.words[:, chunk]]
                self._pack(handle, self._job(handle, slots), chunk, Rows(picks), slots, stream)
            leaving.words[..., : header.top_k].sub_(self._numbers.view(-1, 1, 1, 1), alpha=firsts)
            self.port.put(
                stream, signal, Put(areas.window, self.by_node, layout.runs(areas), 1), header
            )
            for mine, own_slot in zip(leaving, arriving, strict=True):
                own_slot[self.rank] = mine[self.rank]
            self.port.wait(stream, signal, tag)
            counts[1] = arriving.records
            handle.sizes.copy_(counts[..., ROWS].mT)
            if errors is NO_RECORD:
                handle.records = counts.to(_CPU, non_blocking=True)
                handle.counted = stream.resolved().record()
            handle.words = arriving.words.transpose(0, 1)[:, self._order].flatten(0, 2)
        return handle

    def _lower_place(self, cut: Cut, stream: Stream, errors: ErrorRecord) -> Plan:
        plan, counting = Plan(self.device), FRAME.counting
        plan.follow(stream, Stream.of_caller(self.device))
        self.ops.count(
            plan, stream, self._planning, errors, cut._replace(rank=self._inner.rank), counting
        )
        self.ops.place(
            plan, stream, self._planning, NO_RECORD, cut, counting, FRAME.routes, None,
            FRAME.no_counts,
        )  # fmt: skip
        return plan

    def read_counts(self, handle: PutHandle) -> tuple[int, int]:
        """Wait for them, and note the traffic. Returns `find_bad_id`'s two numbers for the rail."""
        assert handle.records is not None and handle.words is not None
        if handle.counted is not None:
            handle.counted.synchronize()
        self.raise_if_failed()
        records, others = handle.records.numpy(), np.arange(self.ranks) != self.rank
        handle.traffic = self.counters.traffic(self.members, *records[..., ROWS].sum(2) * others)
        slots = (self.ranks - 1) * handle.chunks * handle.slot_rows  # the picks' cross whole
        self.counters.add_pass(Traffic(*[slots] * 4), handle.words[0].nbytes, 0)
        return find_bad_id(records[1], self.members)

    def open(
        self,
        handle: Handle,
        header: Header,
        tokens: Rows | None,
        back: Format | None,
        lanes: Lanes,
        channel: int,
    ) -> Exchange:
        exchange = super().open(handle, header, tokens, back, lanes, channel)
        assert isinstance(exchange, PutExchange)
        out, count = exchange.spec.out, self._rows_of(exchange.handle)
        if exchange.spec.cut is None:
            self._last_pass.follow()
            self._meeting.meet(header)
        each = max(area_bytes(row, count) for row in (out, back, _BARE))
        exchange.areas = areas = self.windows.reserve(channel, len(Area), each)
        if out is not None:
            exchange.received = areas.rows(Area.RELAYED, out, count)
        if back is not None:
            exchange.results = areas.rows(Area.SUMS, back, count)
        return exchange

    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        if (back := exchange.spec.back) is not None:
            exchange.sums = back.empty(exchange.handle.tokens, self.device)

    def finish(self, exchange: Exchange) -> None:
        assert isinstance(exchange, PutExchange)
        handle = exchange.handle
        handle.words = handle.records = None
        super().finish(exchange)

    def _rows_of(self, handle: PutHandle) -> int:
        return handle.chunks * self.ranks * handle.slot_rows

    def _job(self, handle: PutHandle, slots: list[Rows]) -> Transfer:
        row = Format.of(slots[0], handle.header.top_k)
        return Transfer(row, bucket(handle.slot_rows), 0, self.ranks)

    def _slots(
        self, exchange: PutExchange, row: Format, chunk: int, far: Area, near: Area
    ) -> list[Rows]:
        """Of this rank's tokens: those for the other nodes, and in its place its own relay's."""
        size, count = exchange.handle.slot_rows, self._rows_of(exchange.handle)
        far_rows, near_rows = (exchange.areas.rows(area, row, count) for area in (far, near))
        first = chunk * self.ranks * size
        slots = [far_rows[at : at + size] for at in range(first, first + self.ranks * size, size)]
        own = first + self._outward.arriving[self.rank] * size
        slots[self.rank] = near_rows[own : own + size]
        return slots

    def _put(self, exchange: PutExchange, stream: Stream, signal: Signal, chunk: int) -> None:
        handle, areas, homeward = exchange.handle, exchange.areas, signal is Signal.RESULTS
        row, slots = (exchange.spec.out, self._outward)
        ends = (Area.PACKED, Area.RELAYED)
        if homeward:
            row, slots, ends = exchange.spec.back, self._homeward, (Area.SUMS, Area.RETURNED)
        if row is None:
            put = Put(areas.window, slots, areas.runs(*ends, _BARE, self.ranks, 0), 1)
        else:
            first = chunk * self.ranks * handle.slot_rows
            runs = areas.runs(*ends, row, self._rows_of(handle), first)
            rows = handle.sizes[int(homeward), chunk]
            put = Put(areas.window, slots, runs, handle.slot_rows, rows)
        self.port.put(stream, signal.of(exchange.spec.channel), put, exchange.header)

    def _send(self, exchange: PutExchange, stream: Stream, chunk: int) -> None:
        if chunk < exchange.sent:
            return
        handle, exchange.sent = exchange.handle, chunk + 1
        stream.resolved().wait(handle.placed)
        handle.placed = None
        if (row := exchange.spec.out) is not None:
            slots = self._slots(exchange, row, chunk, Area.PACKED, Area.RELAYED)
            self._pack(handle, self._job(handle, slots), chunk, exchange.tokens, slots, stream)
        self._put(exchange, stream, Signal.ROWS, chunk)

    def _await_rows(self, exchange: PutExchange, stream: Stream, chunk: int) -> None:
        if chunk >= exchange.awaited:
            exchange.awaited = chunk + 1
            self.port.wait(stream, Signal.ROWS.of(exchange.spec.channel))

    def _sum_results(self, exchange: PutExchange, stream: Stream, chunk: int) -> None:
        self.port.wait(stream, Signal.RESULTS.of(exchange.spec.channel))
        if (row := exchange.spec.back) is not None:
            handle, slots = (
                exchange.handle,
                self._slots(exchange, row, chunk, Area.RETURNED, Area.SUMS),
            )
            self._sum(handle, self._job(handle, slots), chunk, exchange.sums, slots, stream)

    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        return _Lowering(self, exchange, this)

    def look(self) -> None:
        self.port.look()


class _Lowering(Lowering):
    """A chunk is not awaited on the stream of the puts, so the next one's can start meanwhile."""

    def __init__(self, hop: PutHop, exchange: Exchange, this: Any) -> None:
        super().__init__(exchange.spec, exchange.lanes, this)
        self._hop, self.sending = hop, self.lanes.between_nodes
        self.summing = replace(self.lanes.inward, sms=self.sending.sms)

    def send(self, plan: Plan, chunk: int) -> None:
        plan.call(self.sending, self._hop._send, self.this, self.sending, chunk)

    def hand_over(self, plan: Plan, chunk: int, stream: Stream) -> None:
        super().hand_over(plan, chunk, stream)
        plan.call(stream, self._hop._await_rows, self.this, stream, chunk)

    def combine(self, plan: Plan, chunk: int) -> None:
        plan.call(self.sending, self._hop._put, self.this, self.sending, Signal.RESULTS, chunk)
        plan.follow(self.summing, self.sending)
        plan.call(self.summing, self._hop._sum_results, self.this, self.summing, chunk)
