"""What the kernels and their reference have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.counts import Cut
from overlap.a2a.faults import ErrorRecord
from overlap.a2a.rows import Format
from overlap.cuda import Plan, Stream

#: A read is a round trip and a bulk store is not, so the same rate takes more bytes in flight.
READS_PER_WRITE = 8
#: The words of a signal. A kernel that raises it counts in EPOCH, and a stream in WRITTEN. QUEUED
#: is the host's own count of the latter. READY's stamp names the counts' call.
LEVEL, EPOCH, STAMP, WRITTEN, QUEUED = range(5)


class Handshake(NamedTuple):
    """The signals that an operation acquires first and raises last. See `handshake.cuh`."""

    awaited: np.ndarray | None = None
    failed: np.ndarray | None = None
    raised: np.ndarray | None = None
    lowered: np.ndarray | None = None
    progress: Tensor | None = None
    ranks: int = 0
    stride: int = 0
    level: int = 0


#: For work that involves no other rank.
NO_HANDSHAKE = Handshake()


class Transfer(NamedTuple):
    """What one launch moves."""

    row: Format
    #: About how many tokens, or for a copy how many rows. It only sizes the grid.
    rows: int
    #: Bounds the bytes that are on the link at once; 0 leaves them unbounded.
    in_flight: int = 0
    ranks: int = 1
    #: The rank whose rows stay where they are, or -1.
    own: int = -1
    experts_per_rank: int = 0
    #: The rate to which a mirror's link is slowed. The rows that count are a piece of `starts`.
    gb_s: float | None = None
    #: How many pieces a dispatch or a combine takes at once, from the given one on.
    pieces: int = 1
    #: A token's routes, if they are not one for each pick or rank, whichever are fewer.
    fanout: int = 0
    #: Whether a token with no route is only padding, whose sum nothing reads.
    padded: bool = False


class Ops(Protocol):
    """Each method adds one operation to a plan. An argument of type `Any` may be a `Ref`."""

    name: str

    @property
    def dtypes(self) -> Sequence[torch.dtype]:
        """The element types that it can sum."""

    def count(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        errors: ErrorRecord,
        cut: Cut,
        counting: Any,
        stamped: np.ndarray | None = None,
    ) -> None:
        """Write this rank's records into `counting.counts`, and then its stamp into `stamped`."""

    def place(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        errors: ErrorRecord,
        cut: Cut,
        counting: Any,
        routes: Any,
        starts: Any,
        counts: np.ndarray | Tensor | None,
        stamps: np.ndarray | None = None,
    ) -> None:
        """Fill `routes` and `starts` from each rank's `counts`; if `cut.packed`, this one's."""

    def signal(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        starts: Any = None,
        pieces: range = range(0),
    ) -> None:
        """Only make the handshake. After a failure, empty those pieces of `starts`."""

    def write_signal(self, plan: Plan, stream: Stream, handshake: Handshake) -> None:
        """Only raise its signal, once the stream's earlier work is complete. It takes no SM."""

    def carry(
        self,
        plan: Plan,
        stream: Stream,
        row: Format,
        here: Any,
        there: Any,
        runs: Any,
        piece: int,
        outward: bool,
    ) -> None:
        """Have the copy engines copy a piece's `runs` between some `Rows` and some `Buffers`."""

    def dispatch(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        job: Transfer,
        tokens: Any,
        handle: Any,
        piece: int,
        targets: Any,
    ) -> None:
        """Store each token of a piece at its routes, in the `Buffers` of the `targets`."""

    def copy(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        job: Transfer,
        source: Any,
        target: Any,
        starts: Any = None,
        piece: int = 0,
        *,
        rows: int = 0,
        writes: bool = False,
    ) -> None:
        """Copy a piece of `starts`, or else the first `rows`. `writes` is what crosses the link."""

    def combine(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        job: Transfer,
        sums: Any,
        handle: Any,
        piece: int,
        sources: Any,
    ) -> None:
        """Add up, in rank order, the rows at the routes of each token of a piece."""
