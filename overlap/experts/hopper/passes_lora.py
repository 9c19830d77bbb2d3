"""The fused passes with LoRA adapters. Shapes are as in `base`, and r is an adapter's rank.

A small product first shrinks each pick to r numbers. The main product then sums over those as
well, in one more step of each tile, so no matrix of the weights' size is ever made:

    product     its shrunk operand [P, r]        times
    Up          x @ a.T, kept for backward       b.T
    Down        activation @ a.T, kept too       b.T
    GateGrad    grad @ b                         a
    InputGrad   gate gradient @ b                a

That step reads its factor as the other steps read the matrix. So beside a transposed matrix the
factor, which is small, is transposed too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.cuda import Plan, Stream, plus
from overlap.experts.base import Batch, Shape
from overlap.experts.fused.kernels import gathering, projection_of
from overlap.experts.hopper.kernels import gemm, in_order, weight_grad
from overlap.experts.hopper.passes import HopperBackward, HopperForward
from overlap.experts.hopper.tensor_maps import BOX, matrices, windows

_NARROW_TILE = 128


class _Factors(NamedTuple):
    """The adapters of `gate_up` and of `down`, or their gradients."""

    first_a: Tensor | None
    first_b: Tensor | None
    second_a: Tensor | None
    second_b: Tensor | None


class _Shrunk(NamedTuple):
    """A flat [P, r] for each adapter, with the spare rows that `windows` needs."""

    first: Tensor
    second: Tensor


class _Last(NamedTuple):
    """For each adapter, the factor that a pass's `_last_steps` read."""

    first: Tensor | None
    second: Tensor | None


def _shrunk_sizes(shape: Shape, batch: Batch) -> list[int]:
    return [rank * (BOX + batch.picks) for rank in shape.form.lora_ranks]


def _rows(padded: Any, rank: int) -> Any:
    return plus(padded, BOX * 2 * rank)


def _a(shape: Shape, tensor: Any, rank: int, inputs: int) -> Any:
    return matrices(tensor, shape.experts, rank, 2 * inputs)


def _b(shape: Shape, tensor: Any, rank: int, outputs: int) -> Any:
    return matrices(tensor, shape.experts, outputs, 2 * rank)


def _last(shape: Shape, factors: Sequence[Tensor | None]) -> _Last:
    pairs = zip(factors, shape.form.transposed, strict=True)
    return _Last(*(f.mT.contiguous() if turns and f is not None else f for f, turns in pairs))


def _last_steps(shape: Shape, this: Any, product: str, padded: Any, width: int) -> dict[str, Any]:
    """The fields that make a product of `width` columns add a shrunk operand times a factor."""
    projection = projection_of(product)
    rank, transposed = shape.form.lora_ranks[projection], shape.form.transposed[projection]
    like = _b if (product in ("Up", "Down")) != transposed else _a
    shrunk = matrices(_rows(padded, rank), 1, this.batch.picks, 2 * rank)
    factor = like(shape, this.last.second if projection else this.last.first, rank, width)
    return {"lora": True, "shrunk": shrunk, "factor": factor, "rank": rank}


class LoraForward(HopperForward):
    """Also keeps both shrunk operands."""

    def allocate(self) -> None:
        super().allocate()
        self.shrunk = _Shrunk(
            *map(self.weights.down.new_empty, _shrunk_sizes(self.shape, self.batch))
        )
        self.saved, self.factors = (*self.saved, *self.shrunk), _Factors(*self.weights.lora)
        self.last = _last(self.shape, self.factors[1::2])

    def saved_for(self, batch: Batch) -> tuple[Tensor, ...]:
        sizes = zip(self.shrunk, _shrunk_sizes(self.shape, batch), strict=True)
        return super().saved_for(batch)[0], *(shrunk[:size] for shrunk, size in sizes)

    @classmethod
    def _before(
        cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int, product: str
    ) -> dict[str, Any]:
        hidden, width, factors = shape.hidden, shape.intermediate, this.factors
        shrink = partial(
            gemm, plan, stream, shape, picks=this.sorted, chunk=chunk, tile=_NARROW_TILE
        )
        first, second = shape.form.lora_ranks
        if product == "Up" and first:
            shrink(
                "Shrink", **gathering(this.x, this.batch, this.sorted, 2 * hidden),
                b=_a(shape, factors.first_a, first, hidden), n=first, k=hidden,
                out=_rows(this.shrunk.first, first),
            )  # fmt: skip
            return _last_steps(shape, this, product, this.shrunk.first, shape.outputs)
        if product == "Down" and second:
            shrink(
                "Down", a=matrices(this.activation, 1, this.batch.picks, 2 * width),
                b=_a(shape, factors.second_a, second, width), n=second, k=width,
                out=_rows(this.shrunk.second, second),
            )  # fmt: skip
            return _last_steps(shape, this, product, this.shrunk.second, hidden)
        return {}


class LoraBackward(HopperBackward):
    """Holds the shrunk operands' gradients of every chunk until the weight gradients."""

    def _needs_activation(self) -> bool:
        return super()._needs_activation() or _Factors(*self.grads[4:]).second_a is not None

    def allocate(self) -> None:
        super().allocate()
        self.shrunk = _Shrunk(*self.saved[1:])
        self.shrunk_grad = _Shrunk(*map(torch.empty_like, self.shrunk))
        self.factors, self.factor_grads = _Factors(*self.weights.lora), _Factors(*self.grads[4:])
        self.last = _last(self.shape, self.factors[::2])

    @classmethod
    def _before(
        cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int, product: str
    ) -> dict[str, Any]:
        hidden, width, factors = shape.hidden, shape.intermediate, this.factors
        shrink = partial(
            gemm, plan, stream, shape, picks=this.sorted, chunk=chunk, tile=_NARROW_TILE
        )
        first, second = shape.form.lora_ranks
        if product == "GateGrad" and second:
            shrink(
                "ShrinkGrad", **gathering(this.grad, this.batch, this.sorted, 2 * hidden),
                b=_b(shape, factors.second_b, second, hidden), n=second, k=hidden,
                out=_rows(this.shrunk_grad.second, second),
            )  # fmt: skip
            return _last_steps(shape, this, product, this.shrunk_grad.second, width)
        if product == "InputGrad" and first:
            outputs = shape.outputs
            gate_grad = _rows(this.gate_grad, outputs)
            shrink(
                "InputGrad", a=matrices(gate_grad, 1, this.batch.picks, 2 * outputs),
                b=_b(shape, factors.first_b, first, outputs), n=first, k=outputs,
                out=_rows(this.shrunk_grad.first, first),
            )  # fmt: skip
            return _last_steps(shape, this, product, this.shrunk_grad.first, hidden)
        return {}

    @classmethod
    def lower_weight_grads(
        cls,
        plan: Plan,
        stream: Stream,
        shape: Shape,
        this: Any,
        wanted: Sequence[bool],
        scale: float,
    ) -> None:
        super().lower_weight_grads(plan, stream, shape, this, wanted, scale)
        hidden, width, (first, second) = shape.hidden, shape.intermediate, shape.form.lora_ranks
        x, grad = (
            gathering(rows, this.batch, this.sorted, 2 * hidden) for rows in (this.x, this.grad)
        )
        gate_grad = in_order(_rows(this.gate_grad, shape.outputs), 2 * shape.outputs)
        # UpGrad's output is [E, r, m], like an `a`, and DownGrad's [E, m, r], like a `b`.
        products = (
            ("UpGrad", x, hidden, this.shrunk_grad.first, first),
            ("DownGrad", gate_grad, shape.outputs, this.shrunk.first, first),
            (
                "UpGrad",
                in_order(this.activation, 2 * width),
                width,
                this.shrunk_grad.second,
                second,
            ),
            ("DownGrad", grad, hidden, this.shrunk.second, second),
        )
        for name, want, job in zip(_Factors._fields, wanted[4:], products, strict=True):
            product, wide, m, shrunk, rank = job
            if want:
                weight_grad(
                    plan, stream, shape, product, this.sorted, tile=_NARROW_TILE, lora=True,
                    **wide, b=windows(shrunk, this.batch.picks, 2 * rank), m=m, n=rank,
                    out=getattr(this.factor_grads, name), scale=scale,
                )  # fmt: skip


class NarrowLoraForward(LoraForward):
    """As `NarrowForward`."""

    tile = 128


class NarrowLoraBackward(LoraBackward):
    """As `NarrowBackward`."""

    tile = 128
