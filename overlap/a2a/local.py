"""A single rank. Nothing moves: the experts read the tokens and write the sums."""

import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.counters import Counters
from overlap.a2a.counts import (
    BAD_ID,
    COLUMNS,
    MOST_BLOCKS,
    PICKS,
    Arrivals,
    Cut,
    blocks_for,
    even_bounds,
    refuse_bad_id,
)
from overlap.a2a.faults import NO_RECORD, ErrorRecord, Fault
from overlap.a2a.handle import Counting, Exchange, Handle, Request
from overlap.a2a.header import DISPATCH
from overlap.a2a.ops import NO_HANDSHAKE, Ops
from overlap.a2a.transport import Lowering, Transport
from overlap.config import MAX_EXPERTS
from overlap.cuda import Event, Plan, Stream, host_words
from overlap.distributed import Group


class _Counted(threading.local):
    """Where the counts reach the host. Each thread may be in a call of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.event = device, Event(device)

    @cached_property
    def records(self) -> Tensor:
        return host_words(MOST_BLOCKS * (COLUMNS + MAX_EXPERTS), torch.int64, self._device)

    @cached_property
    def words(self) -> memoryview:
        return self.records.numpy().data


@lru_cache(maxsize=256)
def _cut(top_k: int, experts: int, tokens: int, by_expert: bool) -> tuple[Cut, list[int]]:
    """Each block has a piece to itself, so that none has to add the others' counts up."""
    pieces = blocks_for(tokens)
    return Cut(top_k, experts, 1, 0, pieces, 1, by_expert), even_bounds(tokens, pieces)


class LocalTransport(Transport):
    """It counts the picks only to check the ids, and for experts that need the counts."""

    name = "local"
    capturable = True

    def __init__(self, ops: Ops, device: torch.device, group: Group, counters: Counters) -> None:
        super().__init__(ops, device, group.health, group.members, group.rank, counters)
        self.counted = _Counted(device)
        #: Where a kernel reports a bad id, if the host reads no counts.
        self.fault = host_words(len(Fault._fields), torch.int32, device).numpy()
        self._fault_words = self.fault.data

    def look(self) -> None:
        if self._fault_words[0]:
            self.health.fail(Fault(*self.fault.tolist()).describe(self.members))

    def counting(
        self, ids: Tensor, experts: int, layer: int, by_expert: bool, capacity: bool
    ) -> Counting:
        """What a call counts. With a `capacity` the host reads nothing of it."""
        tokens, top_k = ids.shape
        cut, bounds = _cut(top_k, experts, tokens, by_expert)
        if capacity:
            return Counting(cut, ids, bounds, layer, None, capacity=max(tokens * top_k, 1))
        return Counting(cut, ids, bounds, layer, self.counted.records)

    def lower_count(
        self, plan: Plan, stream: Stream, cut: Cut, counting: Any, capacity: bool
    ) -> None:
        """Add the counting. The plan is then for this thread alone, whose `counted` it has."""
        errors = ErrorRecord(self.fault) if capacity else NO_RECORD
        self.ops.count(plan, stream, NO_HANDSHAKE, errors, cut, counting)
        if not capacity:
            plan.record(stream, self.counted.event)

    def checked_counts(self, counting: Counting) -> memoryview:
        """Wait for this thread's last counting, and raise if it has found a bad id."""
        self.counted.event.synchronize()
        cut, width = counting.cut, counting.cut.width
        words = self.counted.words[: cut.pieces * width]
        for bad_id in filter(None, words[BAD_ID::width]):
            refuse_bad_id(self.members[0], bad_id, cut.experts)
        if counting.layer != DISPATCH:
            self.counters.picks_computed += sum(words[PICKS::width])
        return words

    def begin(self, request: Request) -> Handle:
        header, ids = request.header, request.tokens.ids
        assert ids is not None
        tokens, picks, capacity = ids.shape[0], ids.numel(), bool(request.capacity_factor)
        counting = self.counting(ids, header.experts, header.layer, request.by_expert, capacity)
        return Handle(
            header, tokens, 1, [0, tokens], counting=counting,
            sized=not request.by_expert, picks=picks, chunk_picks=picks,
        )  # fmt: skip

    def key(self, exchange: Exchange) -> Any:
        return exchange.spec, exchange.spec.cut and self.counted.event

    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        return _Lowering(self, exchange, this)

    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        handle, spec = exchange.handle, exchange.spec
        if not handle.sized:
            assert handle.counting is not None
            cut, words = handle.counting.cut, self.checked_counts(handle.counting)
            records = np.asarray(words).reshape(1, cut.pieces, cut.width)
            handle.fit(Arrivals.of(records.sum(1, keepdims=True), 0, 1))
        if spec.back is not None:
            exchange.sums = spec.back.empty(handle.tokens, self.device)

    def finish(self, exchange: Exchange) -> None:
        """The host waits only now, with the experts queued, so the GPU never idles."""
        handle = exchange.handle
        counting, handle.counting = handle.counting, None
        if counting is not None and not counting.capacity and handle.arrivals is None:
            self.checked_counts(counting)


class _Lowering(Lowering):
    def __init__(self, transport: LocalTransport, exchange: Exchange, this: Any) -> None:
        super().__init__(exchange.spec, exchange.lanes, this)
        self._transport = transport

    def send(self, plan: Plan, chunk: int) -> None:
        spec, counting = self.spec, self.this.handle.counting
        if spec.cut is not None:
            self._transport.lower_count(plan, self.sending, spec.cut, counting, spec.capacity)
