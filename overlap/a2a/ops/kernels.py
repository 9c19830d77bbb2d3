"""Launches the kernels in this folder."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_uint32, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.capacity import Capacity, Layout
from overlap.a2a.ops.base import READS_PER_WRITE, Alarm, Early, Flags, Gate, Places, Placing
from overlap.a2a.plan import HEADER
from overlap.a2a.rows import Rows
from overlap.config import MAX_CHUNKS
from overlap.cuda import ELEMENTS, Source, Stream, address, launch
from overlap.errors import InputError

_WARPS = 32
#: A buffer for each of 32 warps fills Hopper's shared memory.
BULK_SLICE_BYTES = 7168
#: A row that is only this much longer, as a packed one is, takes fewer warps and not more slices.
_SLICE_SLACK = 256
#: The units that a warp of the portable mover holds in registers (`mover.cuh`).
_SLICE_UNITS = 7 * 32
#: A summing block's warps, and the units that each has in flight (`rows.cuh`).
_SUM_WARPS, _SUM_UNITS = 16, 16 * 32


class _Gate(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("awaited", "failed", "raised", "blocks_done")),
        ("round", c_uint32),
        *((name, c_int) for name in ("ranks", "relative")),
        ("signature", c_uint32),
    )


class _Alarm(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in ("fault", "failed", "posted"))


class _Early(ctypes.Structure):
    _fields_ = (
        ("counts", c_void_p),
        *((name, c_int) for name in ("stride", "sources", "rank", "capacity")),
    )


class _PlanArgs(ctypes.Structure):
    _fields_ = (
        ("gate", _Gate),
        *((name, c_void_p) for name in ("ids", "routes", "reports")),
        *((name, c_int) for name in ("top_k", "fanout", "ranks", "experts")),
        ("bounds", c_int * (MAX_CHUNKS + 2)),
    )


class _LayOutArgs(ctypes.Structure):
    _fields_ = (
        ("gate", _Gate),
        ("alarm", _Alarm),
        *((name, c_void_p) for name in ("reports", "first", "remote")),
        *((name, c_int) for name in ("stride", "sources", "pieces", "chunks", "rank", "ranks")),
        *((name, c_int) for name in ("experts", "layer", *Capacity._fields)),
    )


class _CatchUpArgs(ctypes.Structure):
    _fields_ = (
        ("gate", _Gate),
        ("alarm", _Alarm),
        ("own", c_void_p),
        ("nanoseconds", c_int64),
        ("ahead", c_uint32),
        ("rank", c_int),
    )


_Rows = c_void_p * 3


class _CopyArgs(ctypes.Structure):
    _fields_ = (
        ("gate", _Gate),
        *((name, _Rows) for name in ("from", "to")),
        ("span", c_void_p),
        *((name, c_int) for name in ("rows", "row_bytes", "top_k", "slice_bytes", "paced")),
    )


PLAN = Source("a2a/ops/plan.cu", "plan", _PlanArgs)
LAY_OUT = Source("a2a/ops/lay_out.cu", "lay_out", _LayOutArgs)
CATCH_UP = Source("a2a/ops/catch_up.cu", "catch_up", _CatchUpArgs)


@functools.cache
def copy_source(bulk: bool, unit: int) -> Source:
    """The variant of `copy.cu`."""
    return Source("a2a/ops/copy.cu", "copy", _CopyArgs, (("BULK", int(bulk)), ("UNIT", unit)))


@functools.cache
def dispatch_source(bulk: bool, unit: int, ranks: int) -> Source:
    """The variant of `dispatch.cu`."""
    sizes = ("tokens", "fanout", "top_k", "experts_per_rank", "row_bytes", "slice_bytes", "slices")

    class Args(ctypes.Structure):
        _fields_ = (
            ("gate", _Gate),
            ("early", _Early),
            *((name, c_void_p) for name in ("x", "ids", "weights", "routes", "first")),
            *((name, c_int) for name in (*sizes, "paced", "piece_tokens")),
            ("piece_first", c_int * 16),
            ("targets", _Rows * ranks),
        )

    defines = (("BULK", int(bulk)), ("UNIT", unit), ("RANKS", ranks))
    return Source("a2a/ops/dispatch.cu", "dispatch", Args, defines)


@functools.cache
def combine_source(dtype: torch.dtype, unit: int, ranks: int) -> Source:
    """The variant of `combine.cu`."""

    class Args(ctypes.Structure):
        _fields_ = (
            ("gate", _Gate),
            ("out", _Rows),
            *((name, c_void_p) for name in ("routes", "first")),
            *((name, c_int) for name in ("tokens", "fanout", "top_k", "row_bytes")),
            ("sources", _Rows * ranks),
        )

    defines = (("ELEMENT", ELEMENTS[dtype]), ("UNIT", unit), ("RANKS", ranks))
    return Source("a2a/ops/combine.cu", "combine", Args, defines)


def _at(flags: np.ndarray | None) -> int:
    return 0 if flags is None else flags.ctypes.data


def _gate(gate: Gate) -> _Gate:
    ranks = 0 if gate.failed is None else len(gate.failed)
    flags = (_at(gate.awaited), _at(gate.failed), _at(gate.raised))
    return _Gate(
        *flags, address(gate.blocks_done), gate.round, ranks, gate.relative, gate.signature
    )


def _alarm(alarm: Alarm) -> _Alarm:
    return _Alarm(_at(alarm.fault), _at(alarm.failed), _at(alarm.posted))


def _early(early: Early | None) -> _Early:
    if early is None:
        return _Early()
    counts = early.counts
    return _Early(counts.data_ptr(), counts.stride(0), len(counts), early.rank, early.capacity)


def _rows(rows: Rows | None, first: int = 0) -> tuple[int, ...]:
    """The addresses of row `first`."""
    parts = (None,) * 3 if rows is None else (rows.x, rows.ids, rows.weights)
    return tuple(
        0 if part is None else part.data_ptr() + first * part.shape[1] * part.itemsize
        for part in parts
    )


def _places(places: Places) -> tuple[Any, ...]:
    if isinstance(places.first, Tensor):
        return tuple(map(_rows, places.rows))
    return tuple(map(_rows, places.rows, places.first))


def _first_on_device(places: Places) -> int:
    return places.first.data_ptr() if isinstance(places.first, Tensor) else 0


def _row_shape(rows: Rows) -> tuple[int, int]:
    """A row's bytes, and the unit that it is moved in."""
    size = rows.x.shape[1] * rows.x.itemsize
    return size, rows.x.itemsize if size % 16 else 16


def _top_k(rows: Rows) -> int:
    return 0 if rows.weights is None else rows.weights.shape[1]


def _spread(stream: Stream, most_warps: int, work: int, allowed: int) -> tuple[int, int]:
    """Blocks and warps a block for `work` items, of which `allowed` (0: all) may run at once.

    A paced transfer keeps to the SMs that it fills. Spread thinly, it ran up to a third slower
    beside the other direction, so that a larger budget gave a slower step.
    """
    sms = min(stream.sms, max(2, allowed // most_warps)) if allowed else stream.sms
    warps = max(1, min(sms * most_warps, work, allowed or work))
    each = -(-warps // sms)
    return min(sms, round(warps / each)), each


def _writes(in_flight: int, bulk: bool) -> int:
    """The portable mover paces itself with a fence, which is a round trip, like a read."""
    return in_flight if bulk else in_flight * READS_PER_WRITE


def _warps_for(in_flight: int, warp_bytes: int) -> int:
    return in_flight and max(1, round(in_flight / warp_bytes))


def catch_up(
    stream: Stream, gate: Gate, alarm: Alarm, own: Flags, ahead: int, rank: int, seconds: float
) -> None:
    """Hold `stream` until the gate's awaited flags are `ahead` of what `own` is by then."""
    deadline = int(min(seconds * 1e9, 2**62))
    arguments = _CatchUpArgs(_gate(gate), _alarm(alarm), _at(own), deadline, ahead, rank)
    launch(CATCH_UP, arguments, stream, blocks=1, threads=32)


class Kernels:
    """Implements `Ops`. Tensors are contiguous and aligned to 16 bytes where their rows are."""

    dtypes = tuple(ELEMENTS)

    def __init__(self, *, hopper: bool) -> None:
        self._hopper = hopper
        self.name = "hopper" if hopper else "portable"

    def _mover(self, unit: int) -> tuple[bool, int]:
        """Whether bulk copies can move such rows, and the largest slice."""
        bulk = self._hopper and unit == 16
        return bulk, BULK_SLICE_BYTES if bulk else _SLICE_UNITS * unit

    def plan(
        self,
        stream: Stream,
        gate: Gate,
        ids: Tensor,
        routes: Tensor,
        reports: Tensor,
        bounds: list[int],
        ranks: int,
    ) -> None:
        if routes.shape[1] > 32:
            raise InputError(f"a token can go to 32 ranks at most, not {routes.shape[1]}")
        experts = reports.shape[1] - HEADER - ranks
        arguments = _PlanArgs(
            _gate(gate), address(ids), address(routes), address(reports),
            ids.shape[1], routes.shape[1], ranks, experts, tuple(bounds),
        )  # fmt: skip
        shared = 4 * (experts + _WARPS * ranks)
        blocks = len(bounds) - 1
        launch(PLAN, arguments, stream, blocks=blocks, threads=32 * _WARPS, shared_bytes=shared)

    def lay_out(
        self,
        stream: Stream,
        gate: Gate,
        alarm: Alarm,
        reports: Tensor,
        placing: Placing,
        layout: Layout,
    ) -> None:
        (sources, pieces, width), ranks = reports.shape, layout.first.shape[1]
        arguments = _LayOutArgs(
            _gate(gate), _alarm(alarm), *map(address, (reports, *layout)),
            reports.stride(0), sources, pieces, placing.chunks, placing.rank, ranks,
            width - HEADER - ranks, placing.layer, *placing.capacity,
        )  # fmt: skip
        launch(LAY_OUT, arguments, stream, blocks=1, threads=32 * _WARPS, shared_bytes=8 * ranks)

    def dispatch(
        self,
        stream: Stream,
        gate: Gate,
        tokens: Rows,
        routes: Tensor,
        targets: Places,
        experts_per_rank: int,
        in_flight: int = 0,
    ) -> None:
        row_bytes, unit = _row_shape(tokens)
        bulk, most = self._mover(unit)
        most += bulk * _SLICE_SLACK
        slices = -(-row_bytes // most)
        # Even slices, in whole cache lines.
        slice_bytes = min(most, -(-row_bytes // (slices * 128)) * 128)
        allowed = _warps_for(_writes(in_flight, bulk), slice_bytes)
        # Each rank takes a word of shared memory, which a large job has to find room for.
        most_warps = _WARPS - (len(targets.rows) > 512)
        most_warps = min(most_warps, most_warps * BULK_SLICE_BYTES // slice_bytes)
        blocks, warps = _spread(stream, most_warps, len(tokens) * slices, allowed)
        source = dispatch_source(bulk, unit, len(targets.rows))
        piece_tokens, piece_first = targets.pieces or (2**31 - 1, ())
        arguments = source.arguments(
            _gate(gate), _early(targets.early), *_rows(tokens),
            address(routes), _first_on_device(targets),
            len(tokens), routes.shape[1], _top_k(tokens), experts_per_rank,
            row_bytes, slice_bytes, slices, in_flight > 0,
            piece_tokens, tuple(piece_first), _places(targets),
        )  # fmt: skip
        shared = bulk * warps * slice_bytes
        launch(source, arguments, stream, blocks=blocks, threads=32 * warps, shared_bytes=shared)

    def copy(
        self,
        stream: Stream,
        gate: Gate,
        source: Rows,
        target: Rows,
        *,
        span: Tensor | None = None,
        reads_in_flight: int = 0,
        writes_in_flight: int = 0,
    ) -> None:
        row_bytes, unit = _row_shape(source)
        bulk, slice_bytes = self._mover(unit)
        size = len(source) * row_bytes
        allowed = _warps_for(reads_in_flight or _writes(writes_in_flight, bulk), slice_bytes)
        blocks, warps = _spread(stream, _WARPS, -(-size // slice_bytes), allowed)
        arguments = _CopyArgs(
            _gate(gate), _rows(source), _rows(target), address(span),
            len(source), row_bytes, _top_k(source), slice_bytes, writes_in_flight > 0,
        )  # fmt: skip
        kernel, shared = copy_source(bulk, unit), bulk * warps * slice_bytes
        launch(kernel, arguments, stream, blocks=blocks, threads=32 * warps, shared_bytes=shared)

    def combine(
        self,
        stream: Stream,
        gate: Gate,
        out: Rows,
        routes: Tensor,
        sources: Places,
        in_flight: int = 0,
    ) -> None:
        row_bytes, unit = _row_shape(out)
        allowed = _warps_for(in_flight, min(_SUM_UNITS * unit, row_bytes * routes.shape[1]))
        blocks, warps = _spread(stream, _SUM_WARPS, len(out), allowed)
        source = combine_source(out.x.dtype, unit, len(sources.rows))
        arguments = source.arguments(
            _gate(gate), _rows(out), address(routes), _first_on_device(sources),
            len(out), routes.shape[1], _top_k(out), row_bytes, _places(sources),
        )  # fmt: skip
        launch(source, arguments, stream, blocks=blocks, threads=32 * warps)
