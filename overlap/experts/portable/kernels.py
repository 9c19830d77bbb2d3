"""The variants of the kernels in `gemms.py`, and their arguments. It does not import Triton."""

import ctypes
import functools
import math
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass

import torch

from overlap.cuda import TritonSource, fields_of
from overlap.experts.activation import SWIGLU
from overlap.experts.base import Form
from overlap.experts.fused.kernels import projection_of
from overlap.experts.portable.tiles import Tile

#: Offsets within one expert's matrix are int32.
MAX_MATRIX_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for."""

    product: str
    #: Those of its `Tile`.
    rows: int
    columns: int
    step: int
    slice: int
    #: Whether a matrix's rows in memory run along the summed dimension.
    b_along_k: bool
    biased: bool
    #: Those of `bank.cuh`.
    before: int
    beside: int
    #: Those of its `Activation`, except that a `limit` of 0 is none.
    function: str
    gated: bool
    limit: float
    alpha: float
    offset: float
    interleaved: bool
    clamps_result: bool
    weights_input: bool
    gate_softcap: float
    up_softcap: float

    @property
    def outputs(self) -> int:
        """The first projection's, for each column of the activation."""
        return 1 + self.gated


class _ByMatricesArgs(ctypes.Structure):
    """A is `a`, or is gathered from `own` and `received`, and has `k` columns. The result has `n`.

    For Up, `n` is I. `out_of_chunk` says whether `out` begins at the chunk's first pick. All other
    tensors with a row for each pick cover the whole call.
    """

    _fields_ = (
        *fields_of(c_void_p, "visited a own received b bias out preactivation activation"),
        *fields_of(c_void_p, "row_of offsets weight_of dots"),
        *fields_of(c_int, "experts tokens n k out_of_chunk"),
    )


class _OverPicksArgs(ctypes.Structure):
    """`adds` says whether the result, times `scale`, is added to what `out` holds."""

    _fields_ = (
        *fields_of(c_void_p, "visited own received b out row_of offsets"),
        *fields_of(c_int, "experts chunks tokens m n adds"),
        ("scale", c_float),
    )


#: All other pointers are to rows of the experts' dtype, which are aligned to 16 bytes.
_ELEMENTS = {
    "visited": torch.uint8,
    "row_of": torch.int32,
    "offsets": torch.int32,
    "weight_of": torch.float32,
    "dots": torch.float32,
}


@functools.cache
def gemm_source(
    product: str, dtype: torch.dtype, form: Form, tile: Tile, before: int = 0, beside: int = 0
) -> TritonSource:
    """Forms that differ only in what a product does not look at get the same variant."""
    over_picks, forward = product in ("DownGrad", "UpGrad"), product in ("Up", "Down")
    activation = form.activation if product in ("Up", "GateGrad") else SWIGLU
    assert activation is not None
    projection = projection_of(product)
    variant = Variant(
        product, tile.rows, tile.columns, tile.step, tile.slice,
        b_along_k=not over_picks and forward != form.transposed[projection],
        biased=forward and form.biased[projection], before=before, beside=beside,
        **activation._replace(
            limit=float(activation.limit) if math.isfinite(activation.limit) else 0.0,
            alpha=float(activation.alpha), offset=float(activation.offset),
            gate_softcap=float(activation.gate_softcap), up_softcap=float(activation.up_softcap),
        )._asdict(),
    )  # fmt: skip
    arguments: type[ctypes.Structure] = _OverPicksArgs if over_picks else _ByMatricesArgs
    names = [name for name, *_ in arguments._fields_]
    pointers = [name for name, kind, *_ in arguments._fields_ if kind is c_void_p]
    return TritonSource(
        "overlap.experts.portable.gemms",
        "over_picks" if over_picks else "by_matrices",
        arguments,
        elements=tuple((name, _ELEMENTS.get(name, dtype)) for name in pointers),
        multiples=(
            *((name, 16) for name in pointers if name not in _ELEMENTS),
            *((name, 8) for name in names if name in ("m", "n", "k")),
        ),
        variant=variant,
        warps=tile.warps,
        stages=tile.stages,
    )
