"""What an exchange is for. Ranks compare tags, so that one that is out of step gets an error."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import torch

from overlap import fp8
from overlap.a2a.rows import Format
from overlap.errors import ExchangeError

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DTYPES = (*FLOATS, fp8.PACKED)


class Exchange(IntEnum):
    """The kinds of exchange."""

    PLAN = 0
    FORWARD_DISPATCH = 1
    FORWARD_COMBINE = 2
    BACKWARD_DISPATCH = 3
    BACKWARD_COMBINE = 4


class Tag(NamedTuple):
    """Integers only, since tags travel as such."""

    kind: int
    #: Layers are numbered as they are built; -1 is `Runtime.dispatch`.
    layer: int
    #: Counts a runtime's forward calls. A backward pass has the number of its forward.
    call: int
    needs_grad: int
    experts: int
    dtype: int
    hidden: int
    top_k: int

    @classmethod
    def first(cls, layer: int, call: int, needs_grad: bool, experts: int, row: Format) -> Self:
        """The tag of a call's plan."""
        dtype = _DTYPES.index(row.dtype)
        return cls(
            Exchange.PLAN, layer, call, int(needs_grad), experts, dtype, row.hidden, row.top_k
        )

    def then(self, kind: Exchange, row: Format) -> Self:
        """The tag of a later exchange of the same call."""
        return self._replace(kind=kind, dtype=_DTYPES.index(row.dtype), hidden=row.hidden)

    def __str__(self) -> str:
        kind = Exchange(self.kind).name.lower().replace("_", " ")
        owner = "runtime.dispatch" if self.layer < 0 else f"layer {self.layer}"
        return f"the {kind} of {owner} (call {self.call})"

    def details(self) -> str:
        """The tag in full."""
        dtype = _DTYPES[self.dtype]
        row = f"{self.hidden} bytes of FP8" if dtype == fp8.PACKED else f"{self.hidden} x {dtype}"
        return (
            f"{self} {'with' if self.needs_grad else 'without'} gradients, {self.experts} experts, "
            f"top-{self.top_k}, rows of {row}"
        )


def require_same(rank: int, tag: Tag, other_rank: int, other: Sequence[int]) -> None:
    """Raise unless two ranks are at the same exchange."""
    if tuple(other) != tag:
        raise ExchangeError(
            f"the ranks are out of step: rank {rank} is at {tag.details()}, but rank {other_rank} "
            f"is at {Tag(*other).details()}. Every rank must make the same calls in the same order"
        )
