"""The FP8 kernels put together into a forward and a backward pass. Shapes are as in `base`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from overlap.cuda import Plan, Stream, plus
from overlap.experts.activation import SWIGLU
from overlap.experts.base import Backward, Bank, Shape, Weights, banks
from overlap.experts.fused.kernels import both, gathering
from overlap.experts.fused.passes import dot_parts, find_kept, sum_gradients
from overlap.experts.hopper.kernels import gemm, in_order, weight_grad
from overlap.experts.hopper.passes import HopperForward
from overlap.experts.hopper.quantizers import NO_OPERAND, Fp8Weights, Operand, pair, quantize_picks
from overlap.experts.hopper.tensor_maps import BOX, matrices, windows
from overlap.fp8 import TILE, empty_packed, packed_width


def packed_in_order(rows: Any, count: Any, width: int) -> dict[str, Any]:
    """What `times` takes if each of `count` picks has its own packed row, of so many columns."""
    row_bytes = packed_width(width)
    return {**in_order(rows, row_bytes), "a": matrices(rows, 1, count, row_bytes)}


def times(
    plan: Plan,
    stream: Stream,
    shape: Shape,
    picks: Any,
    chunk: int,
    rows: dict[str, Any],
    weights: Any,
    n: int,
    k: int,
    bank: Bank | None = None,
    *,
    out: Any,
    count: Any,
    **more: Any,
) -> None:
    """Each of `count` picks' packed row times its expert's [n, k] matrix of the `Operand`."""
    # No store reaches the spare rows before `out`, or past its last pick, so they need not exist.
    c = windows(plus(out, -BOX * 2 * n), count, 2 * n)
    b = matrices(weights.values, bank.experts if bank else shape.experts, n, k)
    gemm(
        plan, stream, shape, "Fp8Rows", picks, chunk, bank=bank,
        **rows, b=b, b_scales=weights.scales, c=c, n=n, k=k, **more,
    )  # fmt: skip


def _multiplier(
    plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int
) -> Callable[..., None]:
    """`times` for each bank of a pass. It takes the `Operand` by its name in `Fp8Weights`."""

    def multiply(rows: dict[str, Any], operand: str, n: int, k: int, **out: Any) -> None:
        for bank in banks(shape, this):
            weights = getattr(bank.tensors.fp8, operand)
            times(
                plan, stream, shape, this.sorted, chunk, rows, weights, n, k, bank,
                count=this.batch.picks, **out,
            )  # fmt: skip

    return multiply


def _only(quantized: tuple[Tensor, ...], *names: str) -> Weights:
    """No tensors but those of some of the `Fp8Weights`."""
    operands = Fp8Weights.of(quantized)._asdict().items()
    kept = [part for name, one in operands for part in (one if name in names else NO_OPERAND)]
    return Weights.of([None] * 4, SWIGLU, tuple(kept))


class Fp8Forward(HopperForward):
    """Also keeps the quantised weights, so that the backward pass uses the same."""

    def allocate(self) -> None:
        super().allocate()
        self.fp8 = Fp8Weights.of(self.weights.quantized)
        if self.copies:
            self.copies.fp8 = Fp8Weights.of(self.copies.weights.quantized)

    @staticmethod
    def reads(weights: Weights) -> Weights:
        return _only(weights.quantized, "gate_up", "down")

    def _activation_bytes(self) -> int:
        return packed_width(self.shape.intermediate)

    @classmethod
    def _multiply(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        hidden, width = shape.hidden, shape.intermediate
        multiply = _multiplier(plan, stream, shape, this, chunk)
        x = gathering(this.x, this.batch, this.sorted, packed_width(hidden))
        multiply(x, "gate_up", shape.outputs, hidden, out=this.preactivation)
        quantize_picks(
            plan, stream, shape, "Activation", this.sorted, chunk, channels=width,
            source=this.preactivation, packed=this.activation, row_bytes=packed_width(width),
        )  # fmt: skip
        activation = packed_in_order(this.activation, this.batch.picks, width)
        multiply(activation, "down", hidden, width, out=this.results, out_of_chunk=True)


class Fp8Backward(Backward):
    """Holds the gate's gradient and the activation, transposed, until the weight gradients."""

    @staticmethod
    def reads(weights: Weights, saved: Sequence[Tensor]) -> Weights:
        return _only(tuple(saved[1:]), "gate_up_transposed", "down_transposed")

    def allocate(self) -> None:
        shape, batch, like = self.shape, self.batch, self.weights.down
        width, (for_gate_up, for_down) = shape.intermediate, (g is not None for g in self.grads[:2])
        self.preactivation, self.sorted = find_kept(self)
        self.fp8 = Fp8Weights.of(tuple(self.saved[1:]))
        if self.copies:
            self.copies.fp8 = Fp8Weights.of(self.copies.weights.quantized)
        self.activation_grad = like.new_empty((batch.picks, width))
        self.gate_grad = empty_packed(like, batch.picks, shape.outputs)
        self.results = like.new_empty((batch.chunk_picks, shape.hidden))
        self.dots = like.new_empty((batch.picks, dot_parts(shape)), dtype=torch.float32)

        self.slots = batch.picks // TILE + shape.chunks * (shape.experts + 1)
        slots = partial(Operand.of_slots, like, self.slots)
        self.gate_grad_slots = slots(shape.outputs) if for_gate_up else NO_OPERAND
        self.activation_slots = slots(width) if for_down else NO_OPERAND
        self.row_slots = slots(shape.hidden) if for_gate_up or for_down else NO_OPERAND

    @classmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        hidden, width = shape.hidden, shape.intermediate
        multiply = _multiplier(plan, stream, shape, this, chunk)
        grad = gathering(this.grad, this.batch, this.sorted, packed_width(hidden))
        multiply(grad, "down_transposed", width, hidden, out=this.activation_grad)
        quantize_picks(
            plan, stream, shape, "GateGrad", this.sorted, chunk, channels=width,
            source=this.preactivation, grad=this.activation_grad, dots=this.dots,
            packed=this.gate_grad, row_bytes=packed_width(shape.outputs),
            transposed=pair(this.gate_grad_slots), activation=pair(this.activation_slots),
        )  # fmt: skip
        multiply(
            packed_in_order(this.gate_grad, this.batch.picks, shape.outputs),
            "gate_up_transposed", hidden, shape.outputs, out=this.results, out_of_chunk=True,
        )  # fmt: skip
        sum_gradients(plan, stream, shape, this, chunk)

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
        hidden, width, rows = shape.hidden, shape.intermediate, this.row_slots
        products = (
            (this.x, this.gate_grad_slots, shape.outputs, rows, hidden, "grad_gate_up"),
            (this.grad, rows, hidden, this.activation_slots, width, "grad_down"),
        )
        for number, (arrived, left, m, right, n, out) in enumerate(products):
            if not wanted[number]:
                continue
            if shape.form.transposed[number]:
                left, m, right, n = right, n, left, m
            quantize_picks(
                plan, stream, shape, "Arrived", this.sorted, None, channels=hidden,
                arrived=both(arrived), tokens=this.batch.tokens, row_bytes=packed_width(hidden),
                transposed=pair(rows),
            )  # fmt: skip
            for bank in banks(shape, this):
                weight_grad(
                    plan, stream, shape, "Fp8Picks", this.sorted, bank=bank,
                    a=matrices(left.values, this.slots, m, TILE), a_scales=left.scales, m=m,
                    b=matrices(right.values, this.slots, n, TILE), b_scales=right.scales, n=n,
                    out=getattr(bank.tensors, out), scale=scale, adds=bank.tensors.adds[number],
                )  # fmt: skip
