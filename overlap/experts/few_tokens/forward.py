"""Two launches of `gemv.cu`, and the fused experts' sum. Shapes are as in `base`."""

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
from overlap.experts.fused.kernels import RoutingField, SplitField, activation_defines, both

#: A block groups so many entries of `ids` at once.
_THREADS = 512
#: For each expert, on average. With more, the weights would be read several times.
_MOST_PICKS = 8
#: What a warp of the sum loads of a row at once. A whole row would be several waits for memory.
_PIECE_BYTES = 1024


class _Args(ctypes.Structure):
    _fields_ = (
        ("routing", RoutingField),
        ("rows", SplitField),
        *fields_of(c_void_p, "matrices bias out place_of fault"),
        *fields_of(c_int, "n k layer narrow_weights"),
    )


@functools.cache
def gemv_source(up: bool, dtype: torch.dtype, activation: Activation = SWIGLU) -> Source:
    """The variant of `gemv.cu`."""
    defines = (("UP", int(up)), ("ELEMENT", ELEMENTS[dtype]), ("THREADS", _THREADS))
    return Source(
        "experts/few_tokens/gemv.cu", "gemv", _Args, (*defines, *activation_defines(activation))
    )


def most_tokens(kind: Kind, top_k: int, ranks: int) -> int:
    """Of any rank, in a call that this pass should take from the fused one; -1 if it cannot."""
    takes = not kind.form.lora_ranks and True not in kind.form.transposed
    return min(_MOST_PICKS * kind.sizes[0], _THREADS // ranks) // top_k if takes else -1


class FewTokensForward(Forward):
    """Keeps nothing, so no backward pass can follow it.

    If no rows are received, the picks' weights may also be in the rows' dtype.
    """

    wants_counts = False
    saved = ()

    def allocate(self) -> None:
        shape, batch = self.shape, self.batch
        self.narrow_weights = int(self.pick_weights.own.dtype is shape.dtype)
        entries = (batch.tokens + batch.rows) * shape.top_k
        scratch = workspace.layout(
            4 * entries, 2 * entries * shape.intermediate, 2 * entries * shape.hidden
        )
        self._scratch, (self.place_of, self.activation, self.results) = workspace.allocate(
            self.weights.down, scratch
        )

    def saved_for(self, batch: Batch) -> tuple[Tensor, ...]:
        return ()

    @classmethod
    def lower(
        cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int, **check: Any
    ) -> None:
        """On a single rank, `check` can name the `fault` record for a bad id, and the `layer`."""
        weights, routing = this.weights, kernels.routing(shape, this, chunk)
        multiply = functools.partial(
            plan.launch, blocks=stream.sms, threads=_THREADS, routing=routing,
            narrow_weights=this.narrow_weights,
        )  # fmt: skip
        multiply(
            gemv_source(True, shape.dtype, shape.activation), stream, rows=both(this.x),
            matrices=weights.gate_up, bias=weights.gate_up_bias, n=shape.intermediate,
            k=shape.hidden, out=this.activation, place_of=this.place_of, **check,
        )  # fmt: skip
        multiply(
            gemv_source(False, shape.dtype), stream, rows=(this.activation, None),
            matrices=weights.down, bias=weights.down_bias, n=shape.hidden, k=shape.intermediate,
            out=this.results,
        )  # fmt: skip
        kernels.sum_picks(
            plan, stream, shape, this, chunk, this.out, _PIECE_BYTES, place_of=this.place_of
        )
