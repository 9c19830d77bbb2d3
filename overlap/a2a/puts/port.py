"""The interface of what carries bytes to the other nodes of a rail.

Every rank of the rail has a **window** of the same size, which is cut into slots. A **put** copies
the first rows of one slot to a slot at each other node, and then adds one to a signal there. A
**wait** holds a stream back until one more put of that signal has come from every other node.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.config import RuntimeConfig
from overlap.cuda import Stream
from overlap.distributed import Health
from overlap.sm_partition import Lanes


class Window(NamedTuple):
    """Memory that the other nodes can write."""

    bytes: Tensor
    #: NCCL's name for it.
    handle: int = 0


class Slots(NamedTuple):
    """For each node: the slot that goes to it, and where its own lands here."""

    leaving: list[int]
    arriving: list[int]
    #: int32, on the device: the `leaving` slots, and below them the slots in which those land.
    table: Tensor

    @classmethod
    def of(cls, device: torch.device, *lists: Sequence[int]) -> "Slots":
        """From the slots that leave, those in which they land, and those that arrive."""
        leaving, landing, arriving = map(list, lists)
        table = torch.tensor([leaving, landing], dtype=torch.int32, device=device)
        return cls(leaving, arriving, table)


class Run(NamedTuple):
    """Where in the window slot 0 is at the two ends, and the bytes of a row."""

    source: int
    target: int
    row_bytes: int


class Put(NamedTuple):
    """One to each other node. The signal covers both runs, if there are two."""

    window: Window
    slots: Slots
    runs: Sequence[Run]
    slot_rows: int
    #: On the device, int32: how many rows go to each node; for 0, one may go. None is all.
    rows: Tensor | None = None

    def part(self, start: int, run: Run, slot: int, rows: int) -> Tensor:
        """The bytes of a slot's first rows, at one of the run's ends."""
        first = start + slot * self.slot_rows * run.row_bytes
        return self.window.bytes[first : first + rows * run.row_bytes]


class Tag(NamedTuple):
    """What the first int64 of every other node's slot must be, once it has come."""

    #: int64 [nodes, 2].
    slots: Tensor
    value: int
    #: For the error.
    layer: int


class Port(ABC):
    """Its methods queue their work at once. All ranks of the rail call them in one order."""

    #: What it is, for `Transport.reason`.
    name: str

    def __init__(
        self, device: torch.device, health: Health, members: Sequence[int], node: int
    ) -> None:
        self.device, self.health = device, health
        #: The rail's ranks in the world, and this one's place among them.
        self.members, self.node = list(members), node
        self.others = [other for other in range(len(members)) if other != node]

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:  # noqa: B027
        """Take over new settings."""

    def window(self, size: int) -> Window:
        """Make one. It is a collective call."""
        return Window(torch.empty(size, dtype=torch.uint8, device=self.device))

    def free(self, window: Window) -> None:  # noqa: B027
        """The reverse, once no rank uses it."""

    @abstractmethod
    def put(self, stream: Stream, signal: int, put: Put, exchange: object) -> None:
        """Start it, after the stream's earlier work. `exchange` names the pass in errors."""

    @abstractmethod
    def wait(self, stream: Stream, signal: int, tag: Tag | None = None) -> None:
        """A failure of the job ends it too. Another tag than the right one is such a failure."""

    def look(self) -> None:  # noqa: B027
        """Tell `health` what is known to have failed. Does not wait."""

    def close(self) -> None:  # noqa: B027
        """Free all that it holds. Needs no other rank to take part."""
