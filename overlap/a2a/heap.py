"""Shared memory for the rows that a forward pass receives, which stay until its backward pass.

Each rank manages its own part, and tells the others where a call's rows are to go. So ranks may
free their rows at different times. Only growing is a collective call.
"""

import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.a2a.memory import SharedMemory
from overlap.a2a.peers import Peers
from overlap.a2a.rows import Blocks, Format
from overlap.cuda import Stream, capturing, padded

#: A new segment has slots for calls that need this much more, and adds about this share at least.
_HEADROOM = _GROWTH = 1 / 16
#: A call that fills this share of a slot gets all of it. Its successor then fits in its place.
_NEARLY = 7 / 8


class Span(NamedTuple):
    """Some bytes of one segment."""

    segment: int
    start: int
    size: int


class _Segment(NamedTuple):
    memory: SharedMemory
    blocks: Blocks
    #: The size of the calls that it was made for.
    slot: int


class Heap:
    """Every rank has the same segments, under the same numbers."""

    def __init__(
        self, peers: Peers, device: torch.device, allocate: Callable[[int], SharedMemory]
    ) -> None:
        self._peers, self._device, self._allocate = peers, device, allocate
        self._segments: dict[int, _Segment] = {}
        self._newest = -1
        #: In the order of their addresses. None touches the next.
        self._free: list[Span] = []
        #: The spans of the storages that `keep` has given out.
        self._kept: dict[weakref.ref[Any], Span] = {}
        #: Those die on any thread and at any time, so they wait here.
        self._freed = deque[weakref.ref[Any]]()

    @property
    def segments(self) -> list[SharedMemory]:
        """All its memory."""
        return [segment.memory for segment in self._segments.values()]

    @property
    def is_empty(self) -> bool:
        """Whether it has yet to grow for the first time."""
        return not self._segments

    def grow(self, need: int) -> None:
        """Add a segment in which every rank has room for at least one call of `need` bytes."""
        self._drop_unused()
        slot = padded(int(need * (1 + _HEADROOM)) + 1)
        held = sum(segment.size for segment in self.segments)
        memory = self._allocate(slot * max(1, int(held * _GROWTH) // slot))
        self._newest += 1
        self._free.append(Span(self._newest, 0, memory.size))
        self._segments[self._newest] = _Segment(memory, memory.blocks(self._peers), slot)

    def _drop_unused(self) -> None:
        """A segment that is empty on every rank when the heap has to grow has been outgrown."""
        if self.is_empty or capturing(self._device):
            return
        group = self._peers.group
        self._collect()
        empty = {s.segment for s in self._free if s.size == self._segments[s.segment].memory.size}
        if unused := set.intersection(*group.gather(empty, "compare its unused buffers")):
            Stream.current(self._device).synchronize()  # which has waited for the last pass
            self._free = [span for span in self._free if span.segment not in unused]
            memories = [self._segments.pop(number).memory for number in sorted(unused)]
            group.attempt(lambda: [memory.unmap() for memory in memories], "give up its buffers")
            for memory in memories:
                memory.free()

    def _collect(self) -> None:
        while self._freed:
            self.give_back(self._kept.pop(self._freed.popleft()))

    def take(self) -> Span:
        """The longest free span, which may be empty. `keep` or `give_back` must follow."""
        self._collect()
        if not self._free:
            return Span(0, 0, 0)
        span = max(self._free, key=itemgetter(2))
        self._free.remove(span)
        return span

    def give_back(self, span: Span) -> None:
        """Make a span free, and join it to its free neighbours."""
        if not span.size:
            return
        free, (segment, start, size) = self._free, span
        at = bisect(free, span)
        if at < len(free) and free[at][:2] == (segment, start + size):
            size += free.pop(at).size
        if (
            at
            and (before := free[at - 1]).segment == segment
            and before.start + before.size == start
        ):
            at, start, size = at - 1, before.start, before.size + size
            del free[at]
        free.insert(at, Span(segment, start, size))

    def keep(self, span: Span, rows: int, row: Format, *, for_good: bool) -> Tensor:
        """The first `rows` of a span, which are freed with their storage. The rest is freed now."""
        number, start, _ = span
        size, segment = padded(rows * row.x_bytes), self._segment_of(span)
        if _NEARLY * segment.slot <= size < segment.slot <= span.size:
            size = segment.slot
        self.give_back(Span(number, start + size, span.size - size))
        own = segment.memory.own
        if not size:
            return own.new_empty((0, row.hidden), dtype=row.dtype)
        storage = own.untyped_storage()[start : start + size]
        if not for_good:
            self._kept[weakref.ref(storage, self._freed.append)] = Span(number, start, size)
        return own.new_empty(0, dtype=row.dtype).set_(
            storage, 0, (rows, row.hidden), (row.hidden, 1)
        )

    def _segment_of(self, span: Sequence[int]) -> _Segment:
        return self._segments[span[0] if span[2] else self._newest]

    def blocks(self, spans: Sequence[Sequence[int]]) -> Blocks:
        """Where the spans are that the ranks have taken."""
        found = [(self._segment_of(span).blocks, span[1]) for span in spans]
        return Blocks(
            [blocks.addresses[rank] + start for rank, (blocks, start) in enumerate(found)],
            [blocks.owners[rank] for rank, (blocks, _) in enumerate(found) if blocks.owners],
        )
