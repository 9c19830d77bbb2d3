"""Rows into the FP8 format and out of it, by `convert.cu` or by its reference."""

import ctypes
import functools
from ctypes import c_float, c_int, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap import fp8
from overlap.cuda import (
    ELEMENTS,
    FRAME,
    Cache,
    Plan,
    Source,
    Stream,
    bucket,
    driver,
    fields_of,
    plus,
)
from overlap.experts.base import Batch, Shape, Split

#: `kThreads`, and the tiles that a block takes at once.
_THREADS, _BLOCK_TILES = 1024, 256


class _Args(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "plain packed first_row end_row"),
        *fields_of(c_int, "first end hidden packed_bytes"),
        ("most", c_float),
    )


class Conversion(NamedTuple):
    """Between plain rows of `hidden` x `dtype` and packed ones."""

    pack: bool
    dtype: torch.dtype
    hidden: int
    kernels: str


class _Frame(NamedTuple):
    source: Tensor
    target: Tensor
    rows: int


_plans = Cache[Plan]()


@functools.cache
def convert_source(pack: bool, dtype: torch.dtype) -> Source:
    """The variant of `convert.cu`."""
    defines = (("PACK", int(pack)), ("ELEMENT", ELEMENTS[dtype]))
    return Source("experts/convert.cu", "convert", _Args, defines)


def has_fp8(architecture: str) -> bool:
    """Whether such a GPU has the instructions that convert E4M3."""
    return driver.sm_version(architecture) >= 89


def _has_kernel(how: Conversion, device: torch.device) -> bool:
    on_gpu = device.type == "cuda" and how.kernels != "torch"
    fits = how.dtype.itemsize == 2 and how.hidden % 8 == 0
    return on_gpu and fits and has_fp8(driver.architecture(device))


def _launch(
    plan: Plan, stream: Stream, how: Conversion, source: Any, target: Any, rows: int, **span: Any
) -> None:
    blocks = -(-rows * how.hidden // (fp8.TILE * _BLOCK_TILES))
    # A lane may be only a cap on its grids. Otherwise any SM that is free takes the next block.
    if stream.sms < driver.sm_count(plan.device):
        blocks = min(blocks, stream.sms)
    plan.launch(
        convert_source(how.pack, how.dtype), stream, blocks=blocks, threads=_THREADS,
        plain=source if how.pack else target, packed=target if how.pack else source,
        hidden=how.hidden, packed_bytes=fp8.packed_width(how.hidden),
        most=torch.finfo(how.dtype).max, **span,
    )  # fmt: skip


def _in_torch(how: Conversion, source: Tensor, target: Tensor) -> None:
    target.copy_(fp8.pack(source) if how.pack else fp8.unpack(source, how.hidden, how.dtype))


def _chunk_in_torch(
    how: Conversion, shape: Shape, batch: Batch, source: Split, target: Split, chunk: int
) -> None:
    for rows, part, to in zip(batch.slices(shape, chunk), source, target, strict=True):
        if part is not None and to is not None:
            _in_torch(how, part[rows], to[rows])


def lower_convert(
    plan: Plan,
    stream: Stream,
    how: Conversion,
    shape: Shape,
    batch: Any,
    source: Any,
    target: Any,
    chunk: int,
) -> None:
    """Add the conversion of a chunk's rows. `source` and `target` are `Split` tensors."""
    if not _has_kernel(how, plan.device):
        plan.call(stream, _chunk_in_torch, how, shape, batch, source, target, chunk)
        return
    first, end = chunk * shape.pieces_each, (chunk + 1) * shape.pieces_each
    own = {"first": batch.bounds[first], "end": batch.bounds[end]}
    _launch(plan, stream, how, source.own, target.own, shape.rows, **own)
    if shape.receives:
        span = {"first_row": plus(batch.starts, 4 * first), "end_row": plus(batch.starts, 4 * end)}
        _launch(plan, stream, how, source.received, target.received, shape.rows, **span)


def _lower_all(how: Conversion, device: torch.device, rows: int) -> Plan:
    plan, stream = Plan(device), Stream.of_caller(device)
    _launch(plan, stream, how, FRAME.source, FRAME.target, rows, end=FRAME.rows)
    return plan


def convert(source: Tensor, target: Tensor, kernels: str = "auto") -> None:
    """Fill `target` from `source`. One of them is packed; both are contiguous and aligned."""
    pack = target.dtype == fp8.PACKED
    plain = source if pack else target
    how, rows = Conversion(pack, plain.dtype, plain.shape[1], kernels), len(plain)
    if _has_kernel(how, plain.device):
        key = (how, plain.device, bucket(rows))
        _plans.get(key, _lower_all, *key).run(_Frame(source, target, rows))
    else:
        _in_torch(how, source, target)
