"""What a kernel can find wrong while the host is not looking."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from overlap.a2a.header import layer_name


class Problem(IntEnum):
    """As in `error_record.cuh`."""

    NONE = 0
    BAD_ID = 1
    FULL = 2
    OUT_OF_STEP = 3
    #: A wait for another node has run out. Its `Fault` is for `Health.blame`, and has no text.
    LATE = 4


class ErrorRecord(NamedTuple):
    """Where a kernel reports a `Fault`. See `error_record.cuh`."""

    fields: NDArray[np.int32] | None = None
    failed: NDArray[np.uint32] | None = None
    posted: NDArray[np.int32] | None = None


#: For calls whose counts the host reads, and checks.
NO_RECORD = ErrorRecord()


class Fault(NamedTuple):
    """`rank` counts within the transport."""

    problem: int
    layer: int
    rank: int
    found: int
    limit: int

    def describe(self, members: Sequence[int]) -> str:
        """The error's text."""
        rank, layer = members[self.rank], layer_name(self.layer)
        if self.problem == Problem.BAD_ID:
            return f"in {layer}, {bad_id_message(self.found, rank, self.limit)}"
        if self.problem == Problem.OUT_OF_STEP:
            return (
                f"the ranks are out of step: rank {rank} is at a call of {layer}, but "
                f"rank {members[self.found]} is at another. Every rank must make the same calls, "
                "and replay the same graphs, in the same order"
            )
        return (
            f"in {layer}, the experts of rank {rank} get {self.found} picks, but "
            f"capacity_factor holds {self.limit}. No token is dropped, so the "
            "step is void: raise capacity_factor"
        )


def bad_id_message(bad_id: int, rank: int, experts: int) -> str:
    """What to say of an id that is no expert's."""
    return (
        f"expert id {bad_id} on rank {rank} is out of range: ids run from 0 to {experts - 1}, and "
        "-1 means no pick"
    )
