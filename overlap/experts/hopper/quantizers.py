"""Launches the kernels that make the FP8 products' operands."""

import ctypes
import functools
from ctypes import c_int, c_void_p
from typing import NamedTuple, Self

import torch
from torch import Tensor

from overlap.cuda import ELEMENTS, Source, Stream, address, aligned, driver, launch
from overlap.experts.base import Batch
from overlap.experts.hopper.kernels import Sorted, fields_of
from overlap.fp8 import TILE

JOBS = ("Activation", "GateGrad", "Arrived")
_TEAM_THREADS = 512
_SLOT_SCALE_BYTES = 3 * TILE

_Pair = c_void_p * 2


class _PicksArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "offsets row_of weight_of source grad packed dots"),
        *fields_of(_Pair, "transposed activation"),
        *fields_of(c_int, "first_group groups experts first_slot slots channels row_bytes"),
    )


class _WeightsArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "matrices needed"),
        *fields_of(_Pair, "plain transposed"),
        *fields_of(c_int, "count rows columns"),
    )


@functools.cache
def picks_source(job: str, dtype: torch.dtype) -> Source:
    """The variant of `quantize_picks.cu`."""
    defines = (("JOB", job), ("ELEMENT", ELEMENTS[dtype]))
    return Source("experts/hopper/quantize_picks.cu", "quantize_picks", _PicksArgs, defines)


@functools.cache
def weights_source(dtype: torch.dtype) -> Source:
    """The variant of `quantize_weights.cu`."""
    defines = (("ELEMENT", ELEMENTS[dtype]),)
    return Source("experts/hopper/quantize_weights.cu", "quantize_weights", _WeightsArgs, defines)


class Operand(NamedTuple):
    """A stack of FP8 matrices, whose rows run along the summed dimension."""

    values: Tensor
    scales: Tensor

    @classmethod
    def of_slots(cls, batch: Batch, experts: int, channels: int) -> Self:
        """Room for a call's picks, laid out as in `slots.cuh`."""
        slots = batch.total_picks // TILE + len(batch.chunks) * (experts + 1)
        scales = batch.x.new_empty((slots, channels // TILE, _SLOT_SCALE_BYTES), dtype=torch.uint8)
        return cls(batch.x.new_empty((slots, channels, TILE), dtype=torch.float8_e4m3fn), scales)

    @classmethod
    def of_weights(cls, like: Tensor) -> Self:
        """Room for such matrices. Exponents are read four at a time."""
        count, rows, columns = like.shape
        shape = (count, rows // TILE, -(-columns // (4 * TILE)) * 4)
        values = like.new_empty(like.shape, dtype=torch.float8_e4m3fn)
        return cls(values, like.new_empty(shape, dtype=torch.uint8))


class Fp8Weights(NamedTuple):
    """`Weights.quantized`, by name."""

    gate_up: Operand
    gate_up_transposed: Operand
    down: Operand
    down_transposed: Operand

    @classmethod
    def of(cls, quantized: tuple[Tensor, ...]) -> Self:
        """From the tensors of all four in a row."""
        return cls(*map(Operand, quantized[::2], quantized[1::2]))


def _pair(operand: Operand | None) -> tuple[int, ...]:
    return tuple(map(address, operand or (None, None)))


def quantize_weights(
    gate_up: Tensor, down: Tensor, last: tuple[Tensor, ...] = (), changed: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The tensors of `Fp8Weights`. Those of `last` are written again, if `changed` is set."""
    shapes = (gate_up, gate_up.mT, down, down.mT)
    quantized = last or tuple(part for like in shapes for part in Operand.of_weights(like))
    operands, stream = Fp8Weights.of(quantized), Stream.current(down.device)
    for matrices, pair in ((gate_up, operands[:2]), (down, operands[2:])):
        matrices = aligned(matrices if matrices.dtype in ELEMENTS else matrices.float())
        arguments = _WeightsArgs(
            address(matrices),
            address(changed if last else None),
            *map(_pair, pair),
            *matrices.shape,
        )
        with driver.context(stream.device):
            source = weights_source(matrices.dtype)
            launch(source, arguments, stream, blocks=2 * stream.sms, threads=_TEAM_THREADS)
    return quantized


def quantize_picks(
    stream: Stream,
    job: str,
    every: Sorted,
    batch: Batch,
    chunk: int | None,
    *,
    source: Tensor,
    channels: int,
    grad: Tensor | None = None,
    packed: Tensor | None = None,
    dots: Tensor | None = None,
    transposed: Operand | None = None,
    activation: Operand | None = None,
) -> None:
    """Run one of the `JOBS` on a chunk, or on all. The keywords are those of its `Args`."""
    chunks, bounds = every.offsets.shape
    span = slice(0, batch.total_picks) if chunk is None else batch.picks[chunk]
    first_group, groups = (0, chunks * bounds) if chunk is None else (chunk * bounds, bounds)
    first_slot = span.start // TILE + first_group
    slots = span.stop // TILE + first_group + groups - first_slot
    arrived = packed is None
    arguments = _PicksArgs(
        *map(address, (every.offsets, every.row_of[span], every.weight_of[span])),
        *map(address, (source, grad, packed, dots)), _pair(transposed), _pair(activation),
        first_group, groups, bounds - 1, first_slot, slots, channels,
        (source if packed is None else packed).shape[1],
    )  # fmt: skip
    kernel = picks_source(job, torch.bfloat16 if arrived else source.dtype)
    launch(kernel, arguments, stream, blocks=stream.sms, threads=_TEAM_THREADS * (1 + arrived))
