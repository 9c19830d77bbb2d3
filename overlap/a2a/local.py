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
    Arrivals,
    Cut,
    blocks_for,
    even_bounds,
    refuse_bad_id,
)
from overlap.a2a.faults import NO_RECORD, ErrorRecord, Fault
from overlap.a2a.handle import Counting, Exchange, Handle, Request
from overlap.a2a.ops import NO_HANDSHAKE, Ops
from overlap.a2a.transport import Lowering, Transport
from overlap.config import MAX_EXPERTS
from overlap.cuda import Event, Plan, host_words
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
        self._counted = _Counted(device)
        self._fault = host_words(len(Fault._fields), torch.int32, device).numpy()
        self._fault_words = self._fault.data

    def look(self) -> None:
        if self._fault_words[0]:
            self.health.fail(Fault(*self._fault.tolist()).describe(self.members))

    def begin(self, request: Request) -> Handle:
        header, ids = request.header, request.tokens.ids
        assert ids is not None
        tokens, picks = ids.shape[0], ids.numel()
        cut, bounds = _cut(header.top_k, header.experts, tokens, request.by_expert)
        if request.capacity_factor:  # the host reads nothing
            counting = Counting(cut, ids, bounds, header.layer, None, capacity=max(picks, 1))
        else:
            counting = Counting(cut, ids, bounds, header.layer, self._counted.records)
        return Handle(
            header, tokens, 1, [0, tokens], counting=counting,
            sized=not request.by_expert, picks=picks, chunk_picks=picks,
        )  # fmt: skip

    def key(self, exchange: Exchange) -> Any:
        return exchange.spec, exchange.spec.cut and self._counted.event

    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        return _Lowering(self, exchange, this)

    def _read_counts(self, handle: Handle, cut: Cut) -> None:
        self._counted.event.synchronize()
        words = self._counted.words[: cut.pieces * cut.width]
        for bad_id in filter(None, words[BAD_ID :: cut.width]):
            refuse_bad_id(self.members[0], bad_id, cut.experts)
        if not handle.sized:
            total = np.asarray(words).reshape(1, cut.pieces, cut.width).sum(1, keepdims=True)
            handle.fit(Arrivals.of(total, 0, 1))

    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        handle, spec = exchange.handle, exchange.spec
        if not handle.sized:
            assert spec.cut is not None
            self._read_counts(handle, spec.cut)
        if spec.back is not None:
            exchange.sums = spec.back.empty(handle.tokens, self.device)

    def finish(self, exchange: Exchange) -> None:
        """The host waits only now, with the experts queued, so the GPU never idles."""
        handle, spec = exchange.handle, exchange.spec
        handle.counting = None
        if spec.cut is not None and not spec.capacity and handle.arrivals is None:
            self._read_counts(handle, spec.cut)


class _Lowering(Lowering):
    def __init__(self, transport: LocalTransport, exchange: Exchange, this: Any) -> None:
        super().__init__(exchange.spec, exchange.lanes, this)
        self._transport = transport

    def send(self, plan: Plan, chunk: int) -> None:
        spec, stream, transport = self.spec, self.sending, self._transport
        if spec.cut is None:
            return
        errors = ErrorRecord(transport._fault) if spec.capacity else NO_RECORD
        transport.ops.count(plan, stream, NO_HANDSHAKE, errors, spec.cut, self.this.handle.counting)
        if not spec.capacity:
            plan.record(stream, transport._counted.event)
