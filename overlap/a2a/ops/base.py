"""What the kernels and their twins have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from overlap.a2a.capacity import Capacity, Layout
from overlap.a2a.rows import Rows
from overlap.cuda import Stream

#: A read is a round trip and a bulk store is not, so the same rate takes more bytes in flight.
READS_PER_WRITE = 8

Flags = NDArray[np.uint32]


@dataclass(frozen=True, slots=True)
class Gate:
    """The flags that an operation reads first and raises last. See `gate.cuh`."""

    awaited: Flags | None = None
    failed: Flags | None = None
    raised: Flags | None = None
    blocks_done: Tensor | None = None
    round: int = 0
    relative: bool = False
    signature: int = 0
    #: [ranks, 2]: the words beside the flags, which kernels find by themselves.
    signatures: Flags | None = None


#: For work that involves no other rank.
OPEN = Gate()


@dataclass(frozen=True, slots=True)
class Alarm:
    """Where an operation reports a fault. See `fault.cuh`."""

    fault: NDArray[np.int32]
    failed: Flags | None = None
    posted: NDArray[np.int32] | None = None


@dataclass(frozen=True, slots=True)
class Placing:
    """What `lay_out` needs to know of a call."""

    capacity: Capacity
    chunks: int
    rank: int
    layer: int


@dataclass(frozen=True, slots=True)
class Early:
    """What a dispatch needs to place a call's first piece by itself. See `dispatch.cu`."""

    #: The piece's rows, [source, target]. They are there once the gate opens.
    counts: Tensor
    rank: int
    #: The rows that a target can hold. A rank whose rows do not fit gets none.
    capacity: int


@dataclass(frozen=True, slots=True)
class Places:
    """For each rank, the rows that hold a piece's slots, and which of them is slot 0."""

    rows: Sequence[Rows | None]
    first: Sequence[int] | Tensor
    early: Early | None = None
    #: For a dispatch of several pieces to one rank: the tokens of each, and its `first` there.
    pieces: tuple[int, Sequence[int]] | None = None


class Ops(Protocol):
    """`in_flight` bounds the bytes that are on the link at once; 0 leaves them unbounded."""

    name: str

    @property
    def dtypes(self) -> Sequence[torch.dtype]:
        """The element types that it can sum."""

    def plan(
        self,
        stream: Stream,
        gate: Gate,
        ids: Tensor,
        routes: Tensor,
        reports: Tensor,
        bounds: list[int],
        ranks: int,
    ) -> None:
        """Fill `routes`, and a row of `reports` for each piece between `bounds`."""

    def lay_out(
        self,
        stream: Stream,
        gate: Gate,
        alarm: Alarm,
        reports: Tensor,
        placing: Placing,
        layout: Layout,
    ) -> None:
        """Fill `layout` from the reports, [reporters, pieces, width], or raise the alarm."""

    def dispatch(
        self,
        stream: Stream,
        gate: Gate,
        tokens: Rows,
        routes: Tensor,
        targets: Places,
        experts_per_rank: int,
        in_flight: int = 0,
    ) -> None:
        """Store each token in its slots, leaving out the ranks that have no target."""

    def copy(
        self,
        stream: Stream,
        gate: Gate,
        source: Rows,
        target: Rows,
        *,
        span: Tensor | None = None,
        reads_in_flight: int = 0,
        writes_in_flight: int = 0,
    ) -> None:
        """Copy a run of rows, or of those only the `span`, which is a start and a stop."""

    def combine(
        self,
        stream: Stream,
        gate: Gate,
        out: Rows,
        routes: Tensor,
        sources: Places,
        in_flight: int = 0,
    ) -> None:
        """Sum each token's slots, in rank order."""
