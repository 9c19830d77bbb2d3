"""Adds `gemm.cu` to a launch plan. Tensors and numbers may be a `Ref`."""

import ctypes
import functools
from ctypes import c_float, c_int, c_uint32, c_void_p
from typing import Any

import torch

from overlap.cuda import ELEMENTS, EncodedMap, Plan, Source, Stream, fields_of
from overlap.experts.base import Bank, Form, Shape
from overlap.experts.fused.kernels import (
    SIX_PRODUCTS,
    Defines,
    activation_defines,
    around,
    bank_defines,
    offsets_of,
    projection_of,
)
from overlap.experts.hopper.tensor_maps import matrices

PRODUCTS = (*SIX_PRODUCTS, "Fp8Rows", "Fp8Picks")
_GEMM_THREADS = 384
#: The stages, two panels, the tiles and barriers, and FP8's scales (`Shared` in `problem.cuh`).
GEMM_SHARED_BYTES = 4 * 49152 + 2 * 16384 + 256 + 4 * 640


_ALL_ROWS = 2**32 - 1


class _GemmArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(EncodedMap, "a b c"),
        *fields_of(c_void_p, "own received a_scales b_scales row_of weight_of offsets next_work"),
        *fields_of(c_void_p, "out preactivation activation dots"),
        *fields_of(c_int, "experts chunks m n k"),
        ("scale", c_float),
        ("row_bytes", c_int),
        ("tokens", c_uint32),
        *fields_of(c_int, "out_of_chunk adds"),
        ("bias", c_void_p),
        ("padding", c_int * 12),
    )


class _LoraGemmArgs(ctypes.Structure):
    _fields_ = (
        *_GemmArgs._fields_,
        *fields_of(EncodedMap, "shrunk factor"),
        ("rank", c_int),
        ("lora_padding", c_int * 15),
    )


def form_defines(product: str, form: Form) -> Defines:
    """What one of the first four `PRODUCTS` has to know of the experts."""
    assert form.activation is not None
    projection = projection_of(product)
    flags = {
        "TRANSPOSED": form.transposed[projection],
        "BIAS": form.biased[projection] and product in ("Up", "Down"),
    }
    activation = activation_defines(form.activation) if product in ("Up", "GateGrad") else ()
    return *activation, *((name, 1) for name, is_set in flags.items() if is_set)


@functools.cache
def gemm_source(
    product: str, dtype: torch.dtype, tile: int = 256, lora: bool = False, form: Defines = ()
) -> Source:
    """The variant of `gemm.cu`."""
    defines = (("PRODUCT", product), ("ELEMENT", ELEMENTS[dtype]), ("TILE_N", tile))
    arguments = _LoraGemmArgs if lora else _GemmArgs
    return Source(
        "experts/hopper/gemm.cu", "gemm", arguments, (*defines, ("LORA", int(lora)), *form)
    )


def in_order(rows: Any, row_bytes: int) -> dict[str, Any]:
    """The fields of a product, in FP8 or with `lora`, whose A has a row for each pick."""
    return {"own": rows, "tokens": _ALL_ROWS, "row_bytes": row_bytes}


def gemm(
    plan: Plan,
    stream: Stream,
    shape: Shape,
    product: str,
    picks: Any,
    chunk: int | None,
    tile: int = 256,
    lora: bool = False,
    form: Defines = (),
    bank: Bank | None = None,
    **fields: Any,
) -> None:
    """Add one of the `PRODUCTS`, over a chunk or over all. `fields` are those of its `Args`."""
    bank = bank or Bank(0, shape.experts)
    form += bank_defines(*around(shape, bank, chunk is None, "out_of_chunk" in fields))
    plan.launch(
        gemm_source(product, shape.dtype, tile, lora, form), stream,
        blocks=stream.sms // 2 * 2, threads=_GEMM_THREADS, shared_bytes=GEMM_SHARED_BYTES,
        experts=bank.experts, chunks=shape.chunks if chunk is None else 1,
        offsets=offsets_of(picks, shape, chunk or 0, bank.first), weight_of=picks.weight_of,
        next_work=offsets_of(picks, shape, shape.chunks), **fields,
    )  # fmt: skip


def weight_grad(
    plan: Plan,
    stream: Stream,
    shape: Shape,
    product: str,
    picks: Any,
    *,
    out: Any,
    m: int,
    n: int,
    bank: Bank | None = None,
    **more: Any,
) -> None:
    """Add one that sums over the picks of all chunks. `out` is [E, m, n], or UpGrad's [E, n, m]."""
    rows, columns = (n, m) if product == "UpGrad" else (m, n)
    c = matrices(out, bank.experts if bank else shape.experts, rows, 2 * columns)._replace(
        dtype=shape.dtype
    )
    gemm(plan, stream, shape, product, picks, None, bank=bank, c=c, m=m, n=n, **more)
