"""Launches the kernels in this folder."""

import ctypes
import functools
from ctypes import c_float, c_int, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.cuda import ELEMENTS, Source, Stream, address, launch
from overlap.experts.hopper.tensor_maps import TensorMap

PRODUCTS = ("Up", "Down", "GateGrad", "InputGrad", "DownGrad", "UpGrad", "Fp8Rows", "Fp8Picks")
#: The sort keeps counts for each warp and expert in shared memory.
MAX_LOCAL_EXPERTS = 2048
#: The sum gives each of a row's picks a lane.
MAX_TOP_K = 32
SORT_BLOCKS = 64

_SORT_WARPS = _SUM_WARPS = 16
_GEMM_THREADS = 384
#: The stages, two panels, the tiles and barriers, and FP8's scales (`Shared` in `problem.cuh`).
GEMM_SHARED_BYTES = 4 * 49152 + 2 * 16384 + 256 + 4 * 640


def fields_of(kind: type, names: str) -> list[tuple[str, type]]:
    """Fields of one C type, for a kernel's arguments."""
    return [(name, kind) for name in names.split()]


class _SortArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "ids weights tallies offsets row_of weight_of place_of"),
        *fields_of(c_int, "entries top_k experts first_row first_pick picks placing"),
    )


class _SumArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "results place_of out dots grad_weights"),
        *fields_of(c_int, "rows top_k row_bytes parts"),
    )


class _GemmArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(TensorMap, "a b"),
        *fields_of(c_void_p, "gathered a_scales b_scales row_of weight_of offsets next_work"),
        *fields_of(c_void_p, "out preactivation activation dots"),
        *fields_of(c_int, "experts chunks m n k"),
        ("scale", c_float),
        ("row_bytes", c_int),
        ("padding", c_int * 3),
    )


SORT = Source("experts/hopper/sort.cu", "sort", _SortArgs)


@functools.cache
def sum_source(dtype: torch.dtype) -> Source:
    """The variant of `sum_picks.cu`."""
    defines = (("ELEMENT", ELEMENTS[dtype]),)
    return Source("experts/hopper/sum_picks.cu", "sum_picks", _SumArgs, defines)


@functools.cache
def gemm_source(product: str, dtype: torch.dtype, tile: int = 256) -> Source:
    """The variant of `gemm.cu`."""
    defines = (("PRODUCT", product), ("ELEMENT", ELEMENTS[dtype]), ("TILE_N", tile))
    return Source("experts/hopper/gemm.cu", "gemm", _GemmArgs, defines)


class Sorted(NamedTuple):
    """Picks in the order of their experts: the outputs of `sort.cu`."""

    offsets: Tensor
    row_of: Tensor
    weight_of: Tensor
    place_of: Tensor


def sort(
    stream: Stream,
    ids: Tensor,
    weights: Tensor,
    out: Sorted,
    tallies: Tensor,
    *,
    first_row: int,
    first_pick: int,
) -> None:
    """Sort one chunk's picks. `tallies` is scratch, [SORT_BLOCKS, experts]."""
    experts, threads = tallies.shape[1], 32 * _SORT_WARPS
    blocks = max(1, min(SORT_BLOCKS, stream.sms, ids.numel() // threads))
    shared = 4 * ((_SORT_WARPS + 2) * experts + 1)
    for placing in (False, True):
        arguments = _SortArgs(
            *map(address, (ids, weights, tallies, *out)),
            ids.numel(), ids.shape[1], experts, first_row, first_pick, len(out.row_of), placing,
        )  # fmt: skip
        launch(SORT, arguments, stream, blocks=blocks, threads=threads, shared_bytes=shared)


def sum_picks(
    stream: Stream,
    results: Tensor,
    place_of: Tensor,
    out: Tensor,
    dots: Tensor | None = None,
    grad_weights: Tensor | None = None,
) -> None:
    """Add each row's `results` into `out`, and each pick's `dots` into `grad_weights`."""
    arguments = _SumArgs(
        *map(address, (results, place_of, out, dots, grad_weights)),
        *place_of.shape, out.shape[1] * out.itemsize, 0 if dots is None else dots.shape[1],
    )  # fmt: skip
    blocks = max(1, min(stream.sms, len(out)))
    launch(sum_source(out.dtype), arguments, stream, blocks=blocks, threads=32 * _SUM_WARPS)


def gemm(
    stream: Stream, product: str, picks: Sorted, *, out: Tensor, tile: int = 256, **fields: Any
) -> None:
    """Run one of the `PRODUCTS` on the stream's SMs. `fields` are those of its `Args`."""
    chunks, bounds = picks.offsets.shape
    fields = {"row_of": picks.row_of, "weight_of": picks.weight_of, **fields}
    fields.update(out=out, offsets=picks.offsets)
    if (rows := fields.get("gathered")) is not None:
        fields["row_bytes"] = rows.shape[1] * rows.itemsize
    arguments = _GemmArgs(
        experts=bounds - 1,
        chunks=chunks,
        **{
            name: address(value) if isinstance(value, Tensor) else value
            for name, value in fields.items()
        },
    )
    launch(
        gemm_source(product, out.dtype, tile),
        arguments,
        stream,
        blocks=stream.sms // 2 * 2,
        threads=_GEMM_THREADS,
        shared_bytes=GEMM_SHARED_BYTES,
    )
