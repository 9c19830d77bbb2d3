"""The FP8 kernels put together into a forward and a backward pass. Shapes are as in `base`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from overlap.cuda import Stream
from overlap.experts.base import Backward, Batch, Weights
from overlap.experts.hopper import kernels
from overlap.experts.hopper.kernels import Sorted, gemm
from overlap.experts.hopper.passes import HopperForward, chunk_of
from overlap.experts.hopper.quantizers import Fp8Weights, Operand, quantize_picks
from overlap.experts.hopper.tensor_maps import matrices
from overlap.fp8 import TILE, empty_packed


def times(
    stream: Stream,
    picks: Sorted,
    next_work: Tensor,
    rows: Tensor,
    weights: Operand,
    out: Tensor,
    *,
    gather: bool,
) -> None:
    """Each pick's packed row times its expert's matrix. Without `gather`, `rows` are the picks'."""
    _, n, k = weights.values.shape
    gemm(
        stream, "Fp8Rows", picks, next_work=next_work,
        gathered=rows, row_of=picks.row_of if gather else None,
        b=matrices(weights.values), b_scales=weights.scales, n=n, k=k, out=out,
    )  # fmt: skip


class Fp8Forward(HopperForward):
    """Also keeps the quantised weights, so that the backward pass uses the same."""

    def _room_for_activations(self, picks: int) -> Tensor:
        return empty_packed(self.batch.x, picks, self.weights.down.shape[2])

    def _multiply(self, chunk: int, picks: Sorted, preactivation: Tensor) -> None:
        weights = Fp8Weights.of(self.weights.quantized)
        multiply = partial(times, self.stream, picks, self._next_work)
        multiply(self.batch.x, weights.gate_up, preactivation, gather=True)
        quantize_picks(
            self.stream, "Activation", self._sorted, self.batch, chunk,
            source=preactivation, channels=self.weights.down.shape[2], packed=self._activation,
        )  # fmt: skip
        multiply(self._activation, weights.down, self._results, gather=False)


class Fp8Backward(Backward):
    """Holds the gate's gradient and the activation, transposed, until the weight gradients."""

    def __init__(
        self,
        weights: Weights,
        batch: Batch,
        stream: Stream,
        saved: Sequence[Tensor],
        grad: Tensor,
        wanted: Sequence[bool],
    ) -> None:
        super().__init__(weights, batch, stream, saved, grad, wanted)
        experts, hidden, intermediate = weights.down.shape
        like, most = weights.down, max(1, batch.most_picks)
        self._preactivation, self._sorted = saved[0], Sorted(*saved[1:5])
        self._weights = Fp8Weights.of(tuple(saved[5:]))
        self._activation_grad = like.new_empty((most, intermediate))
        self._gate_grad = empty_packed(like, most, 2 * intermediate)
        self._results = like.new_empty((most, hidden))
        self._dots = like.new_empty((most, intermediate // TILE), dtype=torch.float32)
        self._next_work = like.new_zeros(1, dtype=torch.int32)

        slots = partial(Operand.of_slots, batch, experts)
        self._gate_grad_slots = slots(2 * intermediate) if wanted[0] else None
        self._activation_slots = slots(intermediate) if wanted[1] else None
        self._row_slots = slots(hidden) if wanted[0] or wanted[1] else None

    def run(self, chunk: int, grad_x: Tensor, grad_pick_weights: Tensor) -> None:
        stream, batch, weights = self.stream, self.batch, self._weights
        picks = chunk_of(self._sorted, batch, chunk)
        if len(picks.row_of):
            multiply = partial(times, stream, picks, self._next_work)
            multiply(self.grad, weights.down_transposed, self._activation_grad, gather=True)
            quantize_picks(
                stream, "GateGrad", self._sorted, batch, chunk,
                source=self._preactivation[batch.picks[chunk]], grad=self._activation_grad,
                channels=self._activation_grad.shape[1], packed=self._gate_grad, dots=self._dots,
                transposed=self._gate_grad_slots, activation=self._activation_slots,
            )  # fmt: skip
            multiply(self._gate_grad, weights.gate_up_transposed, self._results, gather=False)
        kernels.sum_picks(
            stream, self._results, picks.place_of, grad_x, self._dots, grad_pick_weights
        )

    def weight_grads(self, scale: float) -> None:
        rows = self._row_slots
        for arrived, left, right, out in (
            (self.batch.x, self._gate_grad_slots, rows, self.grads[0]),
            (self.grad, rows, self._activation_slots, self.grads[1]),
        ):
            if out is None or left is None or right is None:
                continue
            quantize_picks(
                self.stream, "Arrived", self._sorted, self.batch, None,
                source=arrived, channels=self._results.shape[1], transposed=rows,
            )  # fmt: skip
            gemm(
                self.stream, "Fp8Picks", self._sorted, next_work=self._next_work,
                a=matrices(left.values), a_scales=left.scales, m=out.shape[1],
                b=matrices(right.values), b_scales=right.scales, n=out.shape[2],
                out=out, scale=scale,
            )  # fmt: skip
