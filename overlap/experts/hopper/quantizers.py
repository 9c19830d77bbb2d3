"""Launches the kernels that make the FP8 products' operands."""

import ctypes
import functools
from ctypes import c_int, c_void_p
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from overlap.cuda import ELEMENTS, FRAME, Plan, Source, Stream, aligned, fields_of
from overlap.experts.activation import SWIGLU, Activation
from overlap.experts.base import Shape
from overlap.experts.fused.kernels import SplitField, activation_defines
from overlap.fp8 import TILE

JOBS = ("Activation", "GateGrad", "Arrived")
_TEAM_THREADS = 512
_SLOT_SCALE_BYTES = 3 * TILE

_Pair = c_void_p * 2


class _PicksArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "offsets row_of weight_of source"),
        ("arrived", SplitField),
        *fields_of(c_void_p, "grad packed dots"),
        *fields_of(_Pair, "transposed activation"),
        *fields_of(c_int, "first_group groups experts tokens channels row_bytes"),
    )


class _WeightsArgs(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "matrices needed"),
        *fields_of(_Pair, "plain transposed"),
        *fields_of(c_int, "count rows columns"),
    )


@functools.cache
def picks_source(job: str, dtype: torch.dtype, activation: Activation = SWIGLU) -> Source:
    """The variant of `quantize_picks.cu`."""
    defines = (("JOB", job), ("ELEMENT", ELEMENTS[dtype]), *activation_defines(activation))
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
    def of_slots(cls, like: Tensor, slots: int, channels: int) -> Self:
        """Room for a call's picks, laid out as in `slots.cuh`."""
        scales = like.new_empty((slots, channels // TILE, _SLOT_SCALE_BYTES), dtype=torch.uint8)
        return cls(like.new_empty((slots, channels, TILE), dtype=torch.float8_e4m3fn), scales)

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


#: In the place of one that no weight gradient needs.
NO_OPERAND = Operand(None, None)  # type: ignore[arg-type]


class _WeightsFrame(NamedTuple):
    gate_up: Tensor
    down: Tensor
    needed: Tensor | None
    fp8: Fp8Weights


def pair(operand: Any) -> tuple[Any, Any]:
    """An `Operand` in a kernel's arguments."""
    return operand.values, operand.scales


@functools.lru_cache(maxsize=64)
def _weights_plan(device: torch.device, dtype: torch.dtype, *sizes: torch.Size) -> Plan:
    plan, stream, fp8 = Plan(device), Stream.of_caller(device), FRAME.fp8
    stacks = (
        (FRAME.gate_up, fp8.gate_up, fp8.gate_up_transposed),
        (FRAME.down, fp8.down, fp8.down_transposed),
    )
    for (matrices, plain, transposed), (count, rows, columns) in zip(stacks, sizes, strict=True):
        plan.launch(
            weights_source(dtype), stream, blocks=2 * stream.sms, threads=_TEAM_THREADS,
            matrices=matrices, needed=FRAME.needed, plain=pair(plain), transposed=pair(transposed),
            count=count, rows=rows, columns=columns,
        )  # fmt: skip
    return plan


def quantize_weights(
    gate_up: Tensor, down: Tensor, last: tuple[Tensor, ...] = (), changed: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The tensors of `Fp8Weights`. Those of `last` are written again, if `changed` is set."""
    shapes = (gate_up, gate_up.mT, down, down.mT)
    quantized = last or tuple(part for like in shapes for part in Operand.of_weights(like))
    dtype = torch.promote_types(gate_up.dtype, down.dtype)
    dtype = dtype if dtype in ELEMENTS else torch.float32
    gate_up, down = (aligned(matrices.to(dtype)) for matrices in (gate_up, down))
    frame = _WeightsFrame(gate_up, down, changed if last else None, Fp8Weights.of(quantized))
    _weights_plan(down.device, dtype, gate_up.shape, down.shape).run(frame)
    return quantized


def quantize_picks(
    plan: Plan,
    stream: Stream,
    shape: Shape,
    job: str,
    picks: Any,
    chunk: int | None,
    **fields: Any,
) -> None:
    """Add one of the `JOBS`, on a chunk or on all. `fields` are those of its `Args`."""
    bounds, arrived = shape.experts + 1, job == "Arrived"
    variant = (torch.bfloat16, SWIGLU) if arrived else (shape.dtype, shape.activation)
    plan.launch(
        picks_source(job, *variant), stream,
        blocks=stream.sms, threads=_TEAM_THREADS * (1 + arrived),
        offsets=picks.offsets, row_of=picks.row_of, weight_of=picks.weight_of,
        first_group=(chunk or 0) * bounds, groups=bounds * (shape.chunks if chunk is None else 1),
        experts=shape.experts, **fields,
    )  # fmt: skip
