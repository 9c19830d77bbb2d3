"""What the transports whose ranks share memory have in common: `peer` and `host`.

A call's rows are placed on the device, and sent before the host has seen any count. The host only
decides how much room to make. For a small call that is the worst case, and under a
`capacity_factor` what that allows. On a fast link it is a forecast, which the host checks once the
whole pass is queued. Otherwise the rows go into the room that there is, and the host reads the
counts while they travel. If they did not fit, all ranks grow and send them again. Only the copy
engines need the counts before a row leaves.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from overlap.a2a.buffers import BufferSet, Name
from overlap.a2a.counters import Counters, Traffic
from overlap.a2a.counts import (
    BAD_ID,
    COLUMNS,
    PICKS,
    ROWS,
    Arrivals,
    Counts,
    Cut,
    blocks_for,
    bounds_of,
    find_bad_id,
    refuse_bad_id,
)
from overlap.a2a.faults import NO_RECORD
from overlap.a2a.forecast import Forecast
from overlap.a2a.handle import Counting, Exchange, Handle, Request, Spec
from overlap.a2a.header import Header
from overlap.a2a.link import Link, Rates
from overlap.a2a.memory import SharedMemory, fence
from overlap.a2a.node import Node
from overlap.a2a.ops import Ops
from overlap.a2a.ops.base import LEVEL, STAMP
from overlap.a2a.peers import Peers
from overlap.a2a.rows import Buffers, Format, Rows
from overlap.a2a.runs import Runs
from overlap.a2a.signals import CHANNELS, Signal
from overlap.a2a.transport import Hop
from overlap.config import MAX_CHUNKS, MAX_EXPERTS, RuntimeConfig
from overlap.cuda import FRAME, Cache, Event, Plan, Stream
from overlap.errors import DeviceError
from overlap.sm_partition import Lanes

_MOST_PIECES = 16
_ANY_ROOM = 2**31 - 1


class SharedExchange(Exchange):
    """With the places in shared memory that the pass's kernels write and read."""

    targets: Buffers
    sources: Buffers
    #: For the copy engines: this rank's packed tokens, and the results that come back for them.
    packed: Rows
    returned: Rows
    #: The same, as the place of every rank's rows.
    packed_at: Buffers
    returned_at: Buffers


class SharedTransport(Hop):
    """Making it is a collective call."""

    capturable = True
    _exchange = SharedExchange
    #: A shorter piece would spend too much of its time on starting and ending.
    least_piece_bytes = 6 * 2**20

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        peers: Peers,
        counters: Counters,
        *,
        pcie: bool = False,
    ) -> None:
        group = peers.group
        super().__init__(ops, device, group.health, peers.members, group.rank, counters)
        self.peers, self.last_rank = peers, self.rank + peers.shift
        self._link = Link(pcie or self.staged).under(RuntimeConfig())
        self.buffers = BufferSet(peers, device, self.share)
        self._plans, self._forecast = Cache[Plan](), Forecast()
        self._counted = [Event(device) for _ in range(CHANNELS)]
        #: [target, record]: the rank whose record that is.
        self._sources = np.subtract.outer(*[np.arange(self.ranks)] * 2) % self.ranks
        self._records = np.arange(self.ranks)

        words = MAX_CHUNKS * (self.ranks * COLUMNS + MAX_EXPERTS)
        self._node = node = Node(ops, device, peers, counters, self.buffers, words)
        self.counts, self.signals, self.meeting = node.counts, node.signals, node.meeting
        self.errors = self.signals.errors
        # What every call reads, as memoryviews: NumPy is slow to start on so few numbers.
        stamps, nearest_first = (
            self.signals.words[..., Signal.READY, STAMP],
            self._sources[self.rank],
        )
        self._stamps = [stamps[:, channel].data for channel in range(CHANNELS)]
        self._counts_by_distance = [
            [self.counts[source, channel].data for source in nearest_first]
            for channel in range(CHANNELS)
        ]

    @property
    def link(self) -> Link:
        return self._link

    def adopt(self, config: RuntimeConfig, rates: Rates | None) -> None:
        """Settle the mover and the pace. All ranks have the same `rates`."""
        self._link = self._link._replace(rates=rates).under(config)
        self.peers.slow_to(config.link_gb_s)

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        self.adopt(config, self._link.rates)

    @abstractmethod
    def share(self, size: int) -> SharedMemory:
        """Memory of the kind that the rows go through."""

    def _pieces_each(self, request: Request, most_tokens: int, chunks: int) -> int:
        """Into how many pieces a chunk is cut.

        Only a staged row needs pieces. But they decide the order of the weight gradients' sums,
        and `auto` chooses by timing between the transports that cross PCIe. So both have them.
        """
        if not self._link.pcie or request.bounds:
            return 1
        x = request.tokens.x
        chunk_bytes = most_tokens // chunks * x.shape[1] * x.itemsize
        return max(1, min(_MOST_PIECES // chunks, chunk_bytes // self.least_piece_bytes))

    @abstractmethod
    def _meet(self, request: Request) -> list[int]:
        """Meet the other hosts for a call, and return each rank's tokens."""

    @abstractmethod
    def _room(self, header: Header, channel: int, row: Format, rows: int) -> int:
        """Make room for a call's first pass to bring any rank `rows`. Returns what there is."""

    @abstractmethod
    def _targets(self, spec: Spec) -> Buffers:
        """Where the pass's rows go."""

    @abstractmethod
    def _allocate(self, exchange: Any) -> None:
        """Make `received` and `results`."""

    def gather(self, request: Request, numbers: Sequence[int]) -> Sequence[Sequence[int]]:
        return self.meeting.gather(request.header, numbers)

    def begin(self, request: Request) -> Handle:
        header, ids, channel = request.header, request.tokens.ids, request.channel
        assert ids is not None
        ids, sent = self.peers.picks(ids, header.experts) if self.peers.shift else (ids, None)
        self._node.last_pass.follow()
        tokens = self._meet(request)
        most = max(tokens)
        shares = request.shares_for(most)
        chunks, pieces_each = len(shares), self._pieces_each(request, most, len(shares))
        bounds = request.bounds or bounds_of(ids.shape[0], shares, pieces_each)
        pieces = chunks * pieces_each
        blocks = blocks_for(most, pieces)
        picks = sum(tokens) * header.top_k
        sized = bool(request.capacity_factor) or picks <= request.few_picks
        # Over PCIe the first chunk's rows take longer than the host does to read the counts.
        forecasts = request.repeatable and not (sized or self._link.pcie)
        by_expert = request.by_expert and not (sized or forecasts)
        sizes = (ids.shape[1], header.experts, self.ranks, self.rank, pieces, blocks)
        cut = Cut(*sizes, by_expert, to_self=self.to_self)
        counting = Counting(cut, ids, bounds, header.layer, self._node.own_counts[channel])
        counting.stamp = self.meeting.posted % 2**32
        routes, starts = counting.allocate(), ids.new_empty(pieces + 1, dtype=torch.int32)
        handle = Handle(header, most, chunks, bounds, routes, starts, counting, ids=sent)

        if request.capacity_factor:
            picks = request.capacity_for(tokens)
            counting.capacity = max(picks, 1)
        if sized:
            largest, whole = max(shares), sum(shares)
            in_chunk = sum([-(-count * largest // whole) for count in tokens]) * header.top_k
            handle.rows = min(sum(tokens) - (0 if self.to_self else ids.shape[0]), picks)
            handle.most_rows = min(sum(tokens) - (0 if self.to_self else min(tokens)), picks)
            handle.picks, handle.chunk_picks, handle.sized = picks, min(picks, in_chunk), True
        row = Format.of(request.tokens, header.top_k)
        if forecasts:
            handle.all_tokens = sum(tokens)
        if forecasts and self._link.mover == "sms":
            handle.forecast = self._forecast.room(header.layer, handle.all_tokens, header.top_k)
        if (forecast := handle.forecast) is None:
            counting.room = self._make_room(header, channel, row, handle.most_rows)
        else:
            rows = min(self._make_room(header, channel, row, forecast.rows), forecast.most_rows)
            handle.forecast, handle.sized = forecast._replace(most_rows=rows), True
            counting.room = handle.rows = handle.most_rows = rows
            handle.picks = handle.chunk_picks = forecast.picks[self.rank]

        self.signals.note_pass(channel, header)
        key = (cut, channel, request.stream, bool(counting.capacity))
        self._plans.get(key, self._lower_count, *key).run(counting)
        return handle

    def agree(self, handle: Handle, request: Request) -> None:
        """A call that has its room already reads no counts in time, so kernels move its rows."""
        counting, channel = handle.counting, request.channel
        if self._link.mover != "copy_engines" or handle.sized:
            return
        assert counting is not None
        self._check_counts(handle, channel)
        handle.runs = Runs.of(self._fit_to_counts(handle, counting.cut, channel), self.rank)
        self.raise_if_failed()
        row = Format.of(request.tokens, handle.header.top_k)
        self._make_room(handle.header, channel, row, handle.most_rows)
        counting.room = _ANY_ROOM

    def _lower_count(self, cut: Cut, channel: int, stream: Stream, capacity: bool) -> Plan:
        plan, signals = Plan(self.device), self.signals
        plan.follow(stream, Stream.of_caller(self.device))
        handshake = signals.handshake(channel, raises=Signal.READY)
        stamped = signals.words[self.rank, channel, Signal.READY, STAMP:]
        errors = signals.errors if capacity else NO_RECORD
        self.ops.count(plan, stream, handshake, errors, cut, FRAME, stamped)
        if not capacity:
            plan.record(stream, self._counted[channel])
        return plan

    def _make_room(self, header: Header, channel: int, row: Format, rows: int) -> int:
        try:
            return min(self._room(header, channel, row, rows), _ANY_ROOM)
        except DeviceError as error:
            raise _no_room(header, row, rows, error) from error

    def _reserve(self, exchange: Exchange, name: Name, row: Format) -> Buffers:
        header, rows = exchange.header, exchange.handle.most_rows
        try:
            self.buffers.reserve(exchange.spec.channel, name, row, rows)
        except DeviceError as error:
            raise _no_room(header, row, rows, error) from error
        return self.buffers.everyones(exchange.spec.channel, name, row)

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
        assert isinstance(exchange, SharedExchange)
        spec = exchange.spec
        if spec.cut is None:
            self._node.last_pass.follow()
            self.meeting.post(header)
            self.raise_if_failed()
            self.signals.note_pass(channel, header)
            if spec.out is not None:
                self._reserve(exchange, "receive", spec.out)
        if spec.out is not None:
            exchange.targets = self._targets(spec)
        return exchange

    def _check_counts(self, handle: Handle, channel: int) -> None:
        """Wait for every rank's counts, and note the traffic and any bad id."""
        counting, stamps = handle.counting, self._stamps[channel]
        assert counting is not None
        if stamps.tolist().count(counting.stamp) < self.ranks:
            self._counted[channel].synchronize()
            self.meeting.wait(handle.header, lambda: np.asarray(stamps) != counting.stamp)
        fence()
        width, counts = counting.cut.width, self._counts_by_distance[channel]
        size = counting.cut.pieces * width
        mine = [words[size * n : size * (n + 1)] for n, words in enumerate(counts)]
        sent = sum(counts[0][size + ROWS : size * self.ranks : width])
        handle.traffic = Traffic(sent, sum([sum(words[ROWS::width]) for words in mine[1:]]))
        handle.computed = sum([sum(words[PICKS::width]) for words in mine])
        bad_ids = [bad_id for words in mine for bad_id in words[BAD_ID::width]]
        if any(bad_ids):
            sources = [self.members[source] for source in self._sources[self.rank].tolist()]
            counting.bad_id = find_bad_id(np.array(mine).reshape(self.ranks, -1, width), sources)

    def _fit_to_counts(self, handle: Handle, cut: Cut, channel: int) -> Counts:
        """Put the room that the counts ask for into the handle. Returns what `Runs.of` takes."""
        shape = (self.ranks, self.ranks, cut.pieces, cut.width)
        counts = self.counts[:, channel, : shape[1] * shape[2] * shape[3]].reshape(shape)
        arriving, own = counts[self._sources, self._records], None if self.to_self else 0
        rows = arriving[..., ROWS].copy()
        rows[:, 0] *= self.to_self
        handle.most_rows = int(rows.sum((1, 2)).max())
        handle.fit(Arrivals.of(arriving[self.rank], own, handle.chunks))
        if handle.all_tokens:
            picks, forecast = arriving[..., PICKS].sum((1, 2)).tolist(), handle.forecast
            self._forecast.note(handle.header.layer, handle.all_tokens, picks, handle.most_rows)
            handle.overflowed = not (forecast is None or forecast.holds(picks, handle.most_rows))
        return rows

    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        assert isinstance(exchange, SharedExchange)
        handle, spec, counting = exchange.handle, exchange.spec, exchange.handle.counting
        if not handle.sized:
            assert counting is not None and spec.out is not None
            self._check_counts(handle, spec.channel)
            self._fit_to_counts(handle, counting.cut, spec.channel)
            if handle.most_rows > counting.room:
                exchange.lanes.synchronize()
                # No rank waits for this signal before it has come here too.
                self.signals.words[self.rank, spec.channel, Signal.SENT, LEVEL] = 0
                counting.room = self._make_room(
                    handle.header, spec.channel, spec.out, handle.most_rows
                )
                exchange.targets = self._targets(spec)
                send_again()
            self.raise_if_failed()
        if spec.back is not None:
            exchange.sources = self._reserve(exchange, "send", spec.back)
            exchange.sums = exchange.sums_at or spec.back.empty(handle.tokens, self.device)
        self._allocate(exchange)
        if handle.runs is not None and spec.out is not None:
            exchange.packed = spec.out.empty(handle.runs.packed_rows, self.device)
            exchange.packed_at = Buffers.of([exchange.packed] * self.ranks)
        if handle.runs is not None and spec.back is not None:
            exchange.returned = spec.back.empty(handle.runs.packed_rows, self.device)
            exchange.returned_at = Buffers.of([exchange.returned] * self.ranks)

    def finish(self, exchange: Exchange) -> None:
        handle, counting = exchange.handle, exchange.handle.counting
        if counting is not None and not counting.capacity and handle.traffic is None:
            self._check_counts(handle, exchange.spec.channel)
            if handle.forecast is not None:
                self._fit_to_counts(handle, counting.cut, exchange.spec.channel)
        super().finish(exchange)
        if counting is not None:  # such picks were left out, so the ranks are still in step
            refuse_bad_id(*counting.bad_id, handle.header.experts)

    def look(self) -> None:
        self.signals.look()

    def close(self) -> None:
        self._node.close()


def _no_room(header: Header, row: Format, rows: int, error: DeviceError) -> DeviceError:
    if not rows:  # before any count is known, so fewer tokens would not help
        return DeviceError(f"even the smallest buffers for {header} do not fit: {error}")
    return DeviceError(
        f"{header} brings one rank {rows} rows of {row.bytes} bytes, and the buffers for them do "
        f"not fit: {error}. Use fewer tokens a call"
    )
