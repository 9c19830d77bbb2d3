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

from torch import Tensor

from overlap.a2a.memory import SharedMemory
from overlap.a2a.peers import Peers
from overlap.a2a.rows import Blocks, Format

_ALIGNMENT = 512
#: A new segment has slots for calls that need this much more, and adds about this share at least.
_HEADROOM = _GROWTH = 1 / 16
#: A call that fills this share of a slot gets all of it. Its successor then fits in its place.
_NEARLY = 7 / 8


class Span(NamedTuple):
    """Some bytes of one segment."""

    segment: int
    start: int
    size: int


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Heap:
    """Segments are only ever added, so no rank has to stop for it."""

    def __init__(self, peers: Peers, allocate: Callable[[int], SharedMemory]) -> None:
        self._peers, self._allocate = peers, allocate
        self.segments: list[SharedMemory] = []
        self._blocks: list[Blocks] = []
        self._slots: list[int] = []
        #: In the order of their addresses. None touches the next.
        self._free: list[Span] = []
        #: The spans of the storages that `keep` has given out.
        self._kept: dict[weakref.ref[Any], Span] = {}
        #: Those die on any thread and at any time, so they wait here.
        self._freed = deque[weakref.ref[Any]]()

    def grow(self, need: int) -> None:
        """Add a segment in which every rank has room for at least one call of `need` bytes."""
        slot = _aligned(int(need * (1 + _HEADROOM)) + 1)
        held = sum(segment.size for segment in self.segments)
        segment = self._allocate(slot * max(1, int(held * _GROWTH) // slot))
        self._free.append(Span(len(self.segments), 0, segment.size))
        self.segments.append(segment)
        self._slots.append(slot)
        self._blocks.append(segment.blocks(self._peers))

    def take(self) -> Span:
        """The longest free span, which may be empty. `keep` or `give_back` must follow."""
        while self._freed:
            self.give_back(self._kept.pop(self._freed.popleft()))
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
        segment, start, _ = span
        size = _aligned(rows * row.x_bytes)
        if _NEARLY * (slot := self._slots[segment]) <= size < slot <= span.size:
            size = slot
        self.give_back(Span(segment, start + size, span.size - size))
        own = self.segments[segment].own
        if not size:
            return own.new_empty((0, row.hidden), dtype=row.dtype)
        storage = own.untyped_storage()[start : start + size]
        if not for_good:
            self._kept[weakref.ref(storage, self._freed.append)] = Span(segment, start, size)
        return own.new_empty(0, dtype=row.dtype).set_(
            storage, 0, (rows, row.hidden), (row.hidden, 1)
        )

    def blocks(self, spans: Sequence[Sequence[int]]) -> Blocks:
        """Where the spans are that the ranks have taken."""
        found = [(self._blocks[span[0]], span[1]) for span in spans]
        return Blocks(
            [blocks.addresses[rank] + start for rank, (blocks, start) in enumerate(found)],
            [blocks.owners[rank] for rank, (blocks, _) in enumerate(found) if blocks.owners],
        )
