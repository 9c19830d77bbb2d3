"""Adds the kernels in this folder to a launch plan."""

import ctypes
import functools
from ctypes import c_float, c_int, c_uint32, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.counts import Cut
from overlap.a2a.faults import ErrorRecord
from overlap.a2a.ops import engines
from overlap.a2a.ops.base import READS_PER_WRITE, Handshake, Transfer
from overlap.a2a.rows import Format
from overlap.config import MAX_CHUNKS, MAX_FANOUT
from overlap.cuda import ELEMENTS, Plan, Source, Stream, fields_of, plus
from overlap.errors import InputError

_WARPS = 32
#: Those of a block that counts or places (`picks.cuh`).
_PICK_WARPS = 8
#: A buffer for each of 32 warps fills Hopper's shared memory.
BULK_SLICE_BYTES = 7168
#: A row that is only this much longer, as a packed one is, takes fewer warps and not more slices.
_SLICE_SLACK = 256
#: The units that a warp of the portable mover holds in registers (`mover.cuh`).
_SLICE_UNITS = 7 * 32
#: A summing block's warps, and the units that each has in flight (`rows.cuh`).
_SUM_WARPS, _SUM_UNITS = 16, 16 * 32


def struct_of(*fields: tuple[str, Any]) -> type[ctypes.Structure]:
    """A kernel's `Args`, or a part of them."""
    return type("Args", (ctypes.Structure,), {"_fields_": fields})


HANDSHAKE = (
    "handshake",
    struct_of(
        *fields_of(c_void_p, "awaited failed raised lowered progress"),
        *fields_of(c_int, "ranks stride level"),
    ),
)
_THROTTLE = ("throttle", struct_of(("starts", c_void_p), ("nanoseconds", c_float)))
ERRORS = ("errors", struct_of(*fields_of(c_void_p, "fields failed posted")))
_PICKS = (
    "picks",
    struct_of(
        ("ids", c_void_p),
        *fields_of(c_int, "top_k experts ranks origin width pieces blocks_each"),
        ("bounds", c_int * (MAX_CHUNKS + 1)),
    ),
)
_CountArgs = struct_of(
    HANDSHAKE,
    ERRORS,
    _PICKS,
    *fields_of(c_void_p, "tallies counts stamped"),
    ("stamp", c_uint32),
    *fields_of(c_int, "layer rank"),
)
_PlaceArgs = struct_of(
    HANDSHAKE,
    ERRORS,
    _PICKS,
    *fields_of(c_void_p, "tallies counts stamps scratch routes starts"),
    *fields_of(c_int, "source_stride fanout rank packed room own capacity"),
    ("stamp", c_uint32),
    ("layer", c_int),
)
_SignalArgs = struct_of(HANDSHAKE, ("starts", c_void_p), ("pieces", c_int))
_CopyArgs = struct_of(
    HANDSHAKE,
    _THROTTLE,
    *fields_of(c_void_p * 3, "source target"),
    ("starts", c_void_p),
    *fields_of(c_int, "rows row_bytes top_k slice_bytes paced"),
)

COUNT = Source("a2a/ops/count.cu", "count", _CountArgs)
PLACE = Source("a2a/ops/place.cu", "place", _PlaceArgs)
SIGNAL = Source("a2a/ops/signal.cu", "signal", _SignalArgs)


@functools.cache
def copy_source(bulk: bool, unit: int, throttled: bool = False) -> Source:
    """The variant of `copy.cu`."""
    defines = (("BULK", int(bulk)), ("UNIT", unit), ("THROTTLED", int(throttled)))
    return Source("a2a/ops/copy.cu", "copy", _CopyArgs, defines)


@functools.cache
def dispatch_source(bulk: bool, unit: int, ranks: int, throttled: bool = False) -> Source:
    """The variant of `dispatch.cu`."""
    arguments = struct_of(
        HANDSHAKE,
        _THROTTLE,
        *fields_of(c_void_p, "x ids weights routes"),
        *fields_of(c_int, "first_token end_token fanout top_k experts_per_rank row_bytes"),
        *fields_of(c_int, "slice_bytes slices paced own"),
        *fields_of(c_void_p * ranks, "to_x to_ids to_weights"),
    )
    defines = (("BULK", int(bulk)), ("UNIT", unit), ("RANKS", ranks))
    return Source(
        "a2a/ops/dispatch.cu", "dispatch", arguments, (*defines, ("THROTTLED", int(throttled)))
    )


@functools.cache
def combine_source(dtype: torch.dtype, unit: int, ranks: int, throttled: bool = False) -> Source:
    """The variant of `combine.cu`."""
    arguments = struct_of(
        HANDSHAKE,
        _THROTTLE,
        *fields_of(c_void_p, "x weights routes"),
        *fields_of(c_int, "first_token end_token fanout top_k row_bytes own padded"),
        *fields_of(c_void_p * ranks, "from_x from_weights"),
    )
    defines = (("ELEMENT", ELEMENTS[dtype]), ("UNIT", unit), ("RANKS", ranks))
    return Source(
        "a2a/ops/combine.cu", "combine", arguments, (*defines, ("THROTTLED", int(throttled)))
    )


def _picks(cut: Cut, counting: Any) -> dict[str, Any]:
    sizes = ("top_k", "experts", "ranks", "origin", "width", "pieces", "blocks_each")
    bounds = [counting.bounds[piece] for piece in range(cut.pieces + 1)]
    return {"ids": counting.ids, "bounds": bounds, **{name: getattr(cut, name) for name in sizes}}


def _throttle(job: Transfer, starts: Any, piece: int) -> dict[str, Any] | None:
    if not job.gb_s:
        return None
    return {"starts": plus(starts, 4 * piece), "nanoseconds": job.row.bytes / job.gb_s}


def _routes(job: Transfer, handle: Any, piece: int) -> dict[str, Any]:
    return {
        "throttle": _throttle(job, handle.starts, piece),
        "routes": handle.routes,
        "first_token": handle.bounds[piece],
        "end_token": handle.bounds[piece + job.pieces],
        "fanout": job.fanout or min(job.row.top_k, job.ranks),
        "top_k": job.row.top_k,
        "row_bytes": job.row.x_bytes,
        "own": job.own,
    }


def _addresses(blocks: Any, job: Transfer) -> list[Any]:
    return [blocks.addresses[rank] for rank in range(job.ranks)]


def _parts(rows: Any, row: Format) -> tuple[Any, Any, Any]:
    return rows.x, rows.ids if row.ids else None, rows.weights if row.weights else None


def _unit(row: Format) -> int:
    """The bytes that a thread moves at once."""
    return row.dtype.itemsize if row.x_bytes % 16 else 16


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


def summing_grid(
    stream: Stream, unit: int, items: int, item_bytes: int, in_flight: int
) -> dict[str, int]:
    """For a kernel in which a warp sums one item at a time, from so many bytes."""
    allowed = _warps_for(in_flight, min(_SUM_UNITS * unit, item_bytes))
    blocks, warps = _spread(stream, _SUM_WARPS, items, allowed)
    return {"blocks": blocks, "threads": 32 * warps}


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

    def copying_grid(
        self, stream: Stream, unit: int, size: int, in_flight: int, writes: bool
    ) -> tuple[bool, dict[str, int]]:
        """For a kernel that copies `size` bytes: whether in bulk, and its grid and slice."""
        bulk, slice_bytes = self._mover(unit)
        allowed = _warps_for(_writes(in_flight, bulk) if writes else in_flight, slice_bytes)
        blocks, warps = _spread(stream, _WARPS, -(-size // slice_bytes), allowed)
        grid = {"blocks": blocks, "threads": 32 * warps, "slice_bytes": slice_bytes}
        return bulk, {**grid, "shared_bytes": bulk * warps * slice_bytes}

    def count(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        errors: ErrorRecord,
        cut: Cut,
        counting: Any,
        stamped: np.ndarray | None = None,
    ) -> None:
        if cut.fanout > MAX_FANOUT:
            raise InputError(f"a token can go to {MAX_FANOUT} ranks at most, not {cut.fanout}")
        plan.launch(
            COUNT, stream, blocks=cut.pieces * cut.blocks_each, threads=32 * _PICK_WARPS,
            shared_bytes=4 * (cut.experts + _PICK_WARPS * cut.ranks),
            handshake=handshake, errors=errors, picks=_picks(cut, counting),
            tallies=counting.tallies, counts=counting.counts, stamped=stamped, stamp=counting.stamp,
            layer=counting.layer, rank=cut.rank,
        )  # fmt: skip

    def place(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        errors: ErrorRecord,
        cut: Cut,
        counting: Any,
        routes: Any,
        starts: Any,
        counts: np.ndarray | Tensor | None,
        stamps: np.ndarray | None = None,
    ) -> None:
        plan.launch(
            PLACE, stream, blocks=cut.pieces * cut.blocks_each, threads=32 * _PICK_WARPS,
            shared_bytes=4 * (_PICK_WARPS + 1) * cut.ranks,
            handshake=handshake, errors=errors, picks=_picks(cut, counting),
            tallies=counting.tallies, counts=counts, stamps=stamps, scratch=counting.scratch,
            source_stride=counts.strides[0] // 8 if isinstance(counts, np.ndarray) else 0,
            routes=routes, starts=starts, fanout=cut.fanout, rank=cut.rank, packed=cut.packed,
            own=cut.own,
            room=counting.room, capacity=counting.capacity, stamp=counting.stamp,
            layer=counting.layer,
        )  # fmt: skip

    def signal(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        starts: Any = None,
        pieces: range = range(0),
    ) -> None:
        plan.launch(
            SIGNAL, stream, blocks=1, threads=32, handshake=handshake,
            starts=None if starts is None else plus(starts, 4 * pieces.start), pieces=len(pieces),
        )  # fmt: skip

    def write_signal(self, plan: Plan, stream: Stream, handshake: Handshake) -> None:
        plan.call_driver(stream, engines.write_signal, handshake.raised, handshake.level)

    def carry(self, plan: Plan, stream: Stream, *arguments: Any) -> None:
        plan.call_driver(stream, engines.carry, *arguments)

    def dispatch(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        job: Transfer,
        tokens: Any,
        handle: Any,
        piece: int,
        targets: Any,
    ) -> None:
        row, unit = job.row, _unit(job.row)
        bulk, most = self._mover(unit)
        most += bulk * _SLICE_SLACK
        slices = -(-row.x_bytes // most)
        # Even slices, in whole cache lines.
        slice_bytes = min(most, -(-row.x_bytes // (slices * 128)) * 128)
        allowed = _warps_for(_writes(job.in_flight, bulk), slice_bytes)
        most_warps = min(_WARPS, _WARPS * BULK_SLICE_BYTES // slice_bytes)
        blocks, warps = _spread(stream, most_warps, job.rows * slices, allowed)
        x, ids, weights = _parts(tokens, row)
        plan.launch(
            dispatch_source(bulk, unit, job.ranks, bool(job.gb_s)), stream, blocks=blocks,
            threads=32 * warps, shared_bytes=bulk * warps * slice_bytes, handshake=handshake,
            x=x, ids=ids, weights=weights, **_routes(job, handle, piece),
            experts_per_rank=job.experts_per_rank, slice_bytes=slice_bytes, slices=slices,
            paced=job.in_flight > 0, to_x=_addresses(targets.x, job),
            to_ids=_addresses(targets.ids, job) if row.ids else None,
            to_weights=_addresses(targets.weights, job) if row.ids else None,
        )  # fmt: skip

    def copy(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        job: Transfer,
        source: Any,
        target: Any,
        starts: Any = None,
        piece: int = 0,
        *,
        rows: int = 0,
        writes: bool = False,
    ) -> None:
        row, unit = job.row, _unit(job.row)
        bulk, grid = self.copying_grid(stream, unit, job.rows * row.x_bytes, job.in_flight, writes)
        plan.launch(
            copy_source(bulk, unit, bool(job.gb_s)), stream, **grid, handshake=handshake,
            throttle=_throttle(job, starts, piece),
            source=_parts(source, row), target=_parts(target, row),
            starts=None if starts is None else plus(starts, 4 * piece), rows=rows,
            row_bytes=row.x_bytes, top_k=row.top_k, paced=writes and job.in_flight > 0,
        )  # fmt: skip

    def combine(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        job: Transfer,
        sums: Any,
        handle: Any,
        piece: int,
        sources: Any,
    ) -> None:
        row, unit, routes = job.row, _unit(job.row), _routes(job, handle, piece)
        grid = summing_grid(stream, unit, job.rows, row.x_bytes * routes["fanout"], job.in_flight)
        plan.launch(
            combine_source(row.dtype, unit, job.ranks, bool(job.gb_s)), stream, **grid,
            handshake=handshake,
            x=sums.x, weights=sums.weights if row.weights else None, **routes, padded=job.padded,
            from_x=_addresses(sources.x, job),
            from_weights=_addresses(sources.weights, job) if row.weights else None,
        )  # fmt: skip
