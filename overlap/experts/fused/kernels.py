"""Adds the kernels in this folder to a launch plan. Tensors and numbers may be a `Ref`."""

import ctypes
import functools
from ctypes import c_float, c_int, c_void_p
from typing import Any, NamedTuple

import torch

from overlap.cuda import ELEMENTS, Plan, Source, Stream, fields_of, plus
from overlap.experts.activation import SWIGLU, Activation
from overlap.experts.base import Bank, Batch, Shape

#: What `passes` asks of the GEMMs.
SIX_PRODUCTS = ("Up", "Down", "GateGrad", "InputGrad", "DownGrad", "UpGrad")
#: The sort keeps counts for each warp and expert in shared memory.
MAX_LOCAL_EXPERTS = 2048
#: The sum gives each of a row's picks a lane.
MAX_TOP_K = 32
SORT_BLOCKS = 64
BIAS_JOBS = ("Dots", "Sums")

_SORT_WARPS = _SUM_WARPS = 16
_BIAS_THREADS = 1024
#: The words after a call's `offsets`: the counter from which the GEMMs draw their tiles.
_COUNTER_WORDS = 1


Defines = tuple[tuple[str, str | int], ...]


def activation_defines(activation: Activation) -> Defines:
    """The macros of `activation.cuh`."""
    return tuple(
        (name.upper(), value if isinstance(value, str) else f"{float(value):.9g}")
        for name, value in activation._asdict().items()
        if value != getattr(SWIGLU, name)
    )


class _Chunk(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "first_received end_received"),
        *fields_of(c_int, "first_token end_token tokens"),
    )


#: A `Split` in a kernel's arguments.
SplitField = c_void_p * 2


class RoutingField(ctypes.Structure):
    """`routing` fills it."""

    _fields_ = (
        ("chunk", _Chunk),
        *fields_of(c_void_p, "own_ids received_ids"),
        ("weights", SplitField),
        *fields_of(c_int, "top_k experts first_expert padding"),
    )


class _SortArgs(ctypes.Structure):
    _fields_ = (
        ("routing", RoutingField),
        *fields_of(c_void_p, "tallies offsets next_work row_of weight_of place_of"),
        *fields_of(c_int, "picks chunk_picks number placing"),
    )


class _SumArgs(ctypes.Structure):
    _fields_ = (
        ("chunk", _Chunk),
        *fields_of(c_void_p, "results place_of first_pick dots"),
        *fields_of(SplitField, "out grad_weights"),
        *fields_of(c_int, "top_k row_bytes parts piece_bytes"),
    )


class _BiasArgs(ctypes.Structure):
    _fields_ = (
        ("rows", SplitField),
        *fields_of(c_void_p, "row_of weight_of offsets bias dots out"),
        *fields_of(c_int, "tokens width experts chunks parts"),
        ("scale", c_float),
    )


SORT = Source("experts/fused/sort.cu", "sort", _SortArgs)


@functools.cache
def sum_source(dtype: torch.dtype) -> Source:
    """The variant of `sum_picks.cu`."""
    defines = (("ELEMENT", ELEMENTS[dtype]),)
    return Source("experts/fused/sum_picks.cu", "sum_picks", _SumArgs, defines)


@functools.cache
def bias_source(job: str, dtype: torch.dtype, bank: Defines = ()) -> Source:
    """The variant of `biases.cu`."""
    defines = (("JOB", job), ("ELEMENT", ELEMENTS[dtype]), *bank)
    return Source("experts/fused/biases.cu", "biases", _BiasArgs, defines)


def most_experts(shared_bytes: int) -> int:
    """How many the sort takes on a GPU that gives a block so much shared memory."""
    return min(MAX_LOCAL_EXPERTS, (shared_bytes // 4 - 1) // (_SORT_WARPS + 2))


def projection_of(product: str) -> int:
    """Whose matrices one of the first four products reads: 0 is `gate_up`, and 1 `down`."""
    return int(product in ("Down", "GateGrad"))


class Sorted(NamedTuple):
    """Picks in the order of their experts: the outputs of `sort.cu`, as tensors or addresses."""

    #: int32 [chunks, experts + 1], and then the GEMMs' counter.
    offsets: Any
    #: int32 [P], fp32 [P] and int32 [T + R, k].
    row_of: Any
    weight_of: Any
    place_of: Any


def sorted_bytes(shape: Shape, batch: Batch) -> tuple[int, ...]:
    """The sizes of a call's `Sorted`. They do not depend on a forecast."""
    words = shape.chunks * (shape.experts + 1) + _COUNTER_WORDS
    picks = places = batch.all_tokens * shape.top_k
    if not picks:
        picks, places = batch.picks, (batch.tokens + batch.rows) * shape.top_k
    return 4 * words, 4 * picks, 4 * picks, 4 * places


def offsets_of(picks: Any, shape: Shape, chunk: int, expert: int = 0) -> Any:
    """The address of one chunk's offsets, from an expert's on."""
    return plus(picks.offsets, 4 * (chunk * (shape.experts + 1) + expert))


def around(shape: Shape, bank: Bank, over_picks: bool, out_of_chunk: bool) -> tuple[int, int]:
    """What a kernel has to know of the experts outside its bank: see `bank.cuh`."""
    before, beside = bank.first, shape.experts - bank.experts
    return before * (over_picks or out_of_chunk), beside * over_picks


def bank_defines(before: int, beside: int) -> Defines:
    """The macros of `bank.cuh`."""
    return tuple(pair for pair in (("BEFORE", before), ("BESIDE", beside)) if pair[1])


def both(split: Any) -> tuple[Any, Any]:
    """For a `SplitField`."""
    return split.own, split.received


def _chunk(shape: Shape, batch: Any, chunk: int) -> dict[str, Any]:
    first, end = chunk * shape.pieces_each, (chunk + 1) * shape.pieces_each
    return {
        "first_received": plus(batch.starts, 4 * first) if shape.receives else None,
        "end_received": plus(batch.starts, 4 * end) if shape.receives else None,
        "first_token": batch.bounds[first],
        "end_token": batch.bounds[end],
        "tokens": batch.tokens,
    }


def routing(shape: Shape, this: Any, chunk: int) -> dict[str, Any]:
    """What one chunk of a forward pass has picked."""
    return {
        "chunk": _chunk(shape, this.batch, chunk),
        "own_ids": this.ids.own,
        "received_ids": this.ids.received,
        "weights": both(this.pick_weights),
        "top_k": shape.top_k,
        "experts": shape.experts,
        "first_expert": shape.first_expert,
    }


def sort(plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
    """Sort one chunk of a forward pass's picks into `this.sorted`."""
    threads, batch, picks = 32 * _SORT_WARPS, this.batch, this.sorted
    blocks = max(1, min(SORT_BLOCKS, stream.sms, shape.rows * shape.top_k // (2 * threads)))
    for placing in (False, True)[blocks == 1 :]:
        plan.launch(
            SORT, stream, blocks=blocks, threads=threads,
            shared_bytes=4 * ((_SORT_WARPS + 2) * shape.experts + 1),
            routing=routing(shape, this, chunk), number=chunk, placing=placing,
            tallies=this.tallies, offsets=picks.offsets, row_of=picks.row_of,
            weight_of=picks.weight_of, place_of=picks.place_of,
            next_work=offsets_of(picks, shape, shape.chunks),
            picks=batch.picks, chunk_picks=batch.chunk_picks,
        )  # fmt: skip


def sum_picks(
    plan: Plan,
    stream: Stream,
    shape: Shape,
    this: Any,
    chunk: int,
    out: Any,
    piece_bytes: int | None = None,
    **fields: Any,
) -> None:
    """Add each row's `this.results` into `out`, and in a backward pass each pick's `dots` too.

    A warp takes a whole row, or only `piece_bytes` of it.
    """
    row_bytes = shape.hidden * shape.dtype.itemsize
    piece_bytes = piece_bytes or row_bytes
    pieces = shape.rows * -(-row_bytes // piece_bytes)
    plan.launch(
        sum_source(shape.dtype), stream,
        blocks=max(1, min(stream.sms, pieces)), threads=32 * _SUM_WARPS,
        chunk=_chunk(shape, this.batch, chunk), results=this.results, out=both(out),
        top_k=shape.top_k, row_bytes=row_bytes, piece_bytes=piece_bytes, **fields,
    )  # fmt: skip


def biases(
    plan: Plan,
    stream: Stream,
    shape: Shape,
    job: str,
    picks: Any,
    chunk: int | None,
    bank: Bank,
    **fields: Any,
) -> None:
    """Add one of the `BIAS_JOBS`, over a chunk or over all. `fields` are those of its `Args`."""
    defines = bank_defines(*around(shape, bank, chunk is None, False))
    plan.launch(
        bias_source(job, shape.dtype, defines), stream, blocks=stream.sms, threads=_BIAS_THREADS,
        experts=bank.experts, chunks=shape.chunks if chunk is None else 1,
        offsets=offsets_of(picks, shape, chunk or 0, bank.first), **fields,
    )  # fmt: skip


def gathering(rows: Any, batch: Any, picks: Any, row_bytes: int) -> dict[str, Any]:
    """The fields of a product whose A is each pick's row of a `Split` tensor."""
    return {
        "own": rows.own,
        "received": rows.received,
        "tokens": batch.tokens,
        "row_of": picks.row_of,
        "row_bytes": row_bytes,
    }
