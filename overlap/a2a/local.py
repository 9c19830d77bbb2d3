"""A single rank. Nothing moves: the experts read the tokens and write the sums."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.a2a.counters import Counters
from overlap.a2a.counts import (
    BAD_ID,
    COLUMNS,
    MOST_BLOCKS,
    Arrivals,
    Cut,
    blocks_for,
    even_bounds,
    refuse_bad_id,
)
from overlap.a2a.faults import NO_RECORD, ErrorRecord, Fault
from overlap.a2a.handle import Counting, Exchange, Handle, Request
from overlap.a2a.ops import NO_HANDSHAKE, Ops
from overlap.a2a.transport import Transport
from overlap.config import MAX_EXPERTS
from overlap.cuda import FRAME, Cache, Event, Plan, Stream, host_words
from overlap.distributed import Group


class _Counter(NamedTuple):
    cut: Cut
    plan: Plan
    #: The records, unless the host is not to read them, and their column of bad ids.
    counts: Tensor | None = None
    bad_ids: Sequence[int] = ()


class _Counted(threading.local):
    """Where the counts reach the host. Each thread may be in a call of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.plans = device, Cache[_Counter]()
        self.memory: Tensor | None = None
        self.event = Event(device)
        #: Those of the call that is being counted.
        self.bad_ids: Sequence[int] = ()

    def records(self, cut: Cut) -> Tensor:
        if self.memory is None:
            self.memory = host_words(
                MOST_BLOCKS * (COLUMNS + MAX_EXPERTS), torch.int64, self.device
            )
        return self.memory[: cut.pieces * cut.width].view(1, cut.pieces, cut.width)


class LocalTransport(Transport):
    """It counts the picks only to check the ids, and for experts that need the counts."""

    name = "local"
    capturable = True

    def __init__(self, ops: Ops, device: torch.device, group: Group, counters: Counters) -> None:
        super().__init__(ops, device, group.health, group.members, group.rank, counters)
        self._counted = _Counted(device)
        self._fault = host_words(len(Fault._fields), torch.int32, device).numpy()
        self._fault_words = self._fault.data

    def look(self) -> None:
        if self._fault_words[0]:
            self.health.fail(Fault(*self._fault.tolist()).describe(self.members))

    def _lower(
        self, top_k: int, experts: int, blocks: int, by_expert: bool, unread: bool
    ) -> _Counter:
        # Each block has a piece to itself, so that none has to add the others' counts up.
        cut = Cut(top_k, experts, 1, 0, blocks, 1, by_expert)
        plan, stream = Plan(self.device), Stream.of_caller(self.device)
        errors = ErrorRecord(self._fault) if unread else NO_RECORD
        self.ops.count(plan, stream, NO_HANDSHAKE, errors, cut, FRAME)
        if unread:
            return _Counter(cut, plan)
        plan.record(stream, self._counted.event)
        records = self._counted.records(cut)
        return _Counter(cut, plan, records, records.numpy()[0, :, BAD_ID].data)

    def begin(self, request: Request) -> Handle:
        header, ids, tokens = request.header, request.tokens.ids, len(request.tokens)
        assert ids is not None
        unread = bool(request.capacity_factor)
        key = (header.top_k, header.experts, blocks_for(tokens), request.by_expert, unread)
        cut, plan, counts, self._counted.bad_ids = self._counted.plans.get(key, self._lower, *key)
        counting = Counting(cut, ids, even_bounds(tokens, cut.pieces), header.layer, counts)
        plan.run(counting)
        picks = tokens * header.top_k
        return Handle(
            header, tokens, 1, [0, tokens], counting=counting,
            sized=not request.by_expert, picks=picks, chunk_picks=picks,
        )  # fmt: skip

    def _read_counts(self, handle: Handle, counts: Tensor) -> None:
        self._counted.event.synchronize()
        refuse_bad_id(
            self.members[0], next(filter(None, self._counted.bad_ids), 0), handle.header.experts
        )
        if not handle.sized:
            handle.fit(Arrivals.of(counts.numpy().sum(1, keepdims=True), 0, 1))

    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        handle = exchange.handle
        if not handle.sized:
            assert handle.counting is not None and handle.counting.counts is not None
            self._read_counts(handle, handle.counting.counts)
        if exchange.spec.back is not None:
            exchange.sums = exchange.spec.back.empty(handle.tokens, self.device)

    def finish(self, exchange: Exchange) -> None:
        """The host waits only now, with the experts queued, so the GPU never idles."""
        handle = exchange.handle
        counting, handle.counting = handle.counting, None
        if counting is not None and counting.counts is not None and handle.arrivals is None:
            self._read_counts(handle, counting.counts)
