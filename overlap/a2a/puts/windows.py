"""A rank's windows, and where a call's rows lie in them.

No size on the host depends on the routing: each chunk has a slot for every node, with room for all
of the chunk's tokens. So the host need not know the counts, and a CUDA graph can hold a call.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.a2a.buffers import buffer_bytes, refuse_growth_in_a_graph
from overlap.a2a.counts import COLUMNS
from overlap.a2a.puts.port import Port, Run, Window
from overlap.a2a.rows import Format, Rows, as_rows
from overlap.cuda import Stream, padded
from overlap.distributed import Group

_TAG_BYTES = 16


class Area(IntEnum):
    """The equal parts of a window. A window for picks has only the first two."""

    PACKED = 0  # this rank's tokens, in a slot for each node that they go to
    RELAYED = 1  # the rail's tokens for this node, which the inner hop takes for its own
    SUMS = 2  # their results, which the inner hop sums
    RETURNED = 3  # the results for this rank's tokens, laid out as those were


class Areas(NamedTuple):
    """A window, cut up. An area stays where it is whatever the call, until the window grows."""

    window: Window
    each: int

    def start(self, area: Area) -> int:
        """In bytes."""
        return area * self.each

    def rows(self, area: Area, row: Format, count: int) -> Rows:
        """The area as so many rows. Any weights come after all the `x`."""
        memory = self.window.bytes[self.start(area) :][: self.each]
        x = as_rows(memory, row.dtype, row.hidden)[:count]
        if not row.weights:
            return Rows(x)
        weights = as_rows(memory[_weights_start(row, count) :], row.weight_dtype, row.top_k)
        return Rows(x, None, weights[:count])

    def runs(self, source: Area, target: Area, row: Format, count: int, first: int) -> list[Run]:
        """For a put between two areas of `count` rows, whose slot 0 starts at row `first`."""
        parts = [(0, row.x_bytes)]
        parts += [(_weights_start(row, count), row.bytes - row.x_bytes)] * row.weights
        here, there = self.start(source), self.start(target)
        return [
            Run(here + at + first * size, there + at + first * size, size) for at, size in parts
        ]


class PickSlots(NamedTuple):
    """An area of a window for picks. Each node has a slot, which crosses whole."""

    #: int64 [nodes, 2]. They lie at the same place in every call.
    tags: Tensor
    #: int64 [nodes, chunks, COLUMNS]: the counts of the rows that will follow.
    records: Tensor
    #: int32 [nodes, chunks, slot_rows, words]: their picks.
    words: Tensor


class PickLayout(NamedTuple):
    """Where a call's `PickSlots` lie."""

    nodes: int
    chunks: int
    slot_rows: int
    words: int

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """In bytes: where the first slot starts, where its words do, and its length."""
        head = padded(8 * self.chunks * COLUMNS)
        body = padded(4 * self.chunks * self.slot_rows * self.words)
        return padded(_TAG_BYTES * self.nodes), head, head + body

    @property
    def bytes(self) -> int:
        """Of an area."""
        first, _, each = self._sizes
        return first + self.nodes * each

    def slots(self, areas: Areas, area: Area) -> PickSlots:
        """The area as tensors."""
        (first, head, each), (nodes, *shape) = self._sizes, self
        memory = areas.window.bytes[areas.start(area) :][: self.bytes]
        slots = memory[first:].view(nodes, each)
        return PickSlots(
            memory[: _TAG_BYTES * nodes].view(torch.int64).view(nodes, -1),
            slots.view(torch.int64)[:, : self.chunks * COLUMNS].unflatten(1, (-1, COLUMNS)),
            slots[:, head:].view(torch.int32)[:, : math.prod(shape)].unflatten(1, shape),
        )

    def runs(self, areas: Areas) -> list[Run]:
        """For a put in which a slot is one row."""
        (first, _, each), target = self._sizes, areas.start(Area.RELAYED)
        return [Run(0, target, _TAG_BYTES), Run(first, target + first, each)]


def slot_rows(most_tokens: int, chunks: int) -> int:
    """A slot holds the longest chunk of any rank."""
    return max(1, -(-most_tokens // chunks))


def _weights_start(row: Format, count: int) -> int:
    return padded(count * row.x_bytes)


def area_bytes(row: Format | None, count: int) -> int:
    """What so many rows take."""
    return 0 if row is None else _weights_start(row, count) + count * (row.bytes - row.x_bytes)


class Windows:
    """A window is made when a pass first needs it, and has the same size on every rank."""

    def __init__(self, port: Port, group: Group) -> None:
        self._port, self._group = port, group
        self._made: dict[tuple[int, int], Areas] = {}
        #: Those that have been outgrown, but that a graph may still use.
        self._retired: list[Areas] = []

    def reserve(self, channel: int, areas: int, each: int) -> Areas:
        """The channel's window of so many areas of `each` bytes or more. All ranks ask alike."""
        old, port = self._made.get((channel, areas)), self._port
        if old is not None and old.each >= each:
            return old
        refuse_growth_in_a_graph(port.device)
        if old is not None:
            del self._made[channel, areas]
            if port.health.captured:
                self._retired.append(old)
            else:
                Stream.current(port.device).synchronize()  # which has waited for the last pass
                self._group.gather(None, "give up its window")
                port.free(old.window)
        each = buffer_bytes(each)
        with torch.inference_mode(False):
            self._made[channel, areas] = made = Areas(port.window(areas * each), each)
        return made
