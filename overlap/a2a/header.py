"""What a pass is for. Ranks compare call headers, so that one that is out of step gets an error."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import torch

from overlap import fp8
from overlap.a2a.rows import Format
from overlap.errors import ExchangeError

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DTYPES = (*FLOATS, fp8.PACKED)


#: The layer numbers of calls that belong to no layer.
DISPATCH, CALLERS_WEIGHTS = -1, -2


def layer_name(number: int) -> str:
    """For messages."""
    names = {DISPATCH: "runtime.dispatch", CALLERS_WEIGHTS: "runtime.experts"}
    return names.get(number, f"layer {number}")


class Kind(IntEnum):
    """A pass goes by the first exchange in it. A layer's two are PLAN and BACKWARD_DISPATCH."""

    PLAN = 0
    FORWARD_COMBINE = 1
    BACKWARD_DISPATCH = 2
    BACKWARD_COMBINE = 3


class Header(NamedTuple):
    """Integers only, since headers travel as such."""

    kind: int
    #: Layers are numbered as they are built; see `layer_name` for calls that belong to none.
    layer: int
    #: Counts a runtime's forward calls. A backward pass has the number of its forward.
    call: int
    needs_grad: int
    experts: int
    dtype: int
    hidden: int
    top_k: int
    #: Whether it is part of a step of several paired micro-batches, whose calls get other chunks.
    in_pairs: int = 0

    @classmethod
    def first(
        cls, layer: int, call: int, grad: bool, experts: int, row: Format, in_pairs: bool = False
    ) -> Self:
        """That of a call's first pass."""
        sizes = (_DTYPES.index(row.dtype), row.hidden, row.top_k)
        return cls(Kind.PLAN, layer, call, int(grad), experts, *sizes, int(in_pairs))

    def then(self, kind: Kind, row: Format) -> Self:
        """That of a later pass of the same call."""
        return type(self)(kind, *self[1:5], _DTYPES.index(row.dtype), row.hidden, *self[7:])

    def __str__(self) -> str:
        kind = Kind(self.kind).name.lower().replace("_", " ")
        return f"the {kind} of {layer_name(self.layer)} (call {self.call})"

    def details(self) -> str:
        """The header in full."""
        dtype = _DTYPES[self.dtype]
        row = f"{self.hidden} bytes of FP8" if dtype == fp8.PACKED else f"{self.hidden} x {dtype}"
        return (
            f"{self} {'with' if self.needs_grad else 'without'} gradients, {self.experts} experts, "
            f"top-{self.top_k}, rows of {row}{', among several micro-batches' * self.in_pairs}"
        )


def require_same(rank: int, header: Header, other_rank: int, other: Sequence[int]) -> None:
    """Raise unless two ranks are at the same pass."""
    if tuple(other) != header:
        raise ExchangeError(
            f"the ranks are out of step: rank {rank} is at {header.details()}, but rank "
            f"{other_rank} is at {Header(*other).details()}. Every rank must make the same calls "
            "in the same order"
        )
