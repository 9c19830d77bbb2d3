"""The sort and the sum of the fused experts, around `gemv.cu`. Shapes are as in `base`."""

import ctypes
import functools
from ctypes import c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from overlap.cuda import ELEMENTS, Plan, Source, Stream, fields_of
from overlap.experts.activation import SWIGLU, Activation
from overlap.experts.base import Batch, Forward, Kind, Shape
from overlap.experts.fused import kernels, workspace
from overlap.experts.fused.kernels import Defines, Sorted, SplitField, activation_defines, both

#: For each expert, on average. Where tiles of 128 rows become as fast has not been measured.
_MOST_PICKS = 8
_WARPS, _DEPTH = 16, 8


class _Args(ctypes.Structure):
    _fields_ = (
        ("rows", SplitField),
        *fields_of(c_void_p, "row_of weight_of offsets matrices bias out"),
        *fields_of(c_int, "tokens experts n k"),
    )


@functools.cache
def gemv_source(up: bool, dtype: torch.dtype, activation: Activation = SWIGLU) -> Source:
    """The variant of `gemv.cu`."""
    defines: Defines = (("UP", int(up)), ("ELEMENT", ELEMENTS[dtype]))
    defines += (("WARPS", _WARPS), ("DEPTH", _DEPTH), *activation_defines(activation))
    return Source("experts/few_tokens/gemv.cu", "gemv", _Args, defines)


def most_picks(kind: Kind) -> int:
    """Of a rank, in a call that this pass should take from the fused one; -1 if it cannot."""
    takes = not kind.form.lora_ranks and True not in kind.form.transposed
    return _MOST_PICKS * kind.sizes[0] if takes else -1


class FewTokensForward(Forward):
    """Keeps nothing, so no backward pass can follow it."""

    wants_counts = False
    saved = ()

    def allocate(self) -> None:
        shape, batch = self.shape, self.batch
        scratch = workspace.layout(
            *kernels.sorted_bytes(shape, batch),
            4 * kernels.SORT_BLOCKS * shape.experts,
            2 * batch.picks * shape.intermediate,
            2 * batch.chunk_picks * shape.hidden,
        )
        self._scratch, (*picks, self.tallies, self.activation, self.results) = workspace.allocate(
            self.weights.down, scratch
        )
        self.sorted = Sorted(*picks)

    def saved_for(self, batch: Batch) -> tuple[Tensor, ...]:
        return ()

    @classmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        picks, weights = this.sorted, this.weights
        multiply = functools.partial(
            plan.launch, blocks=stream.sms, threads=32 * _WARPS,
            shared_bytes=8 * (shape.experts + 1), experts=shape.experts,
            offsets=kernels.offsets_of(picks, shape, chunk), weight_of=picks.weight_of,
        )  # fmt: skip
        kernels.sort(plan, stream, shape, this, chunk)
        multiply(
            gemv_source(True, shape.dtype, shape.activation), stream, rows=both(this.x),
            row_of=picks.row_of, tokens=this.batch.tokens, matrices=weights.gate_up,
            bias=weights.gate_up_bias, n=shape.intermediate, k=shape.hidden, out=this.activation,
        )  # fmt: skip
        multiply(
            gemv_source(False, shape.dtype), stream, rows=(this.activation, None),
            matrices=weights.down, bias=weights.down_bias, n=shape.hidden, k=shape.intermediate,
            out=this.results,
        )  # fmt: skip
        kernels.sum_picks(plan, stream, shape, this, chunk, this.out)
