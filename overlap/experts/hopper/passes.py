"""The fused kernels put together into a forward and a backward pass. Shapes are as in `base`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from overlap.cuda import Stream
from overlap.experts.base import Backward, Batch, Forward, Weights
from overlap.experts.hopper import kernels
from overlap.experts.hopper.kernels import Sorted, gemm
from overlap.experts.hopper.tensor_maps import BOX, matrices, windows

_DOT_COLUMNS = 128


def chunk_of(every: Sorted, batch: Batch, chunk: int) -> Sorted:
    """One chunk's part of a sort."""
    picks, rows = batch.picks[chunk], batch.chunks[chunk]
    offsets = every.offsets[chunk : chunk + 1]
    return Sorted(offsets, every.row_of[picks], every.weight_of[picks], every.place_of[rows])


class HopperForward(Forward):
    """Keeps the pre-activation [P, 2I] and the sort, and nothing else."""

    needs_counts = False
    tile = 256

    def __init__(self, weights: Weights, batch: Batch, stream: Stream) -> None:
        super().__init__(weights, batch, stream)
        experts, hidden, intermediate = weights.down.shape
        like, picks = weights.down, batch.total_picks
        self._preactivation = like.new_empty((picks, 2 * intermediate))
        self._sorted = Sorted(
            like.new_empty((len(batch.chunks), experts + 1), dtype=torch.int32),
            like.new_empty(picks, dtype=torch.int32),
            like.new_empty(picks, dtype=torch.float32),
            like.new_empty((len(batch.x), batch.top_k), dtype=torch.int32),
        )
        self.saved = (self._preactivation, *self._sorted, *weights.quantized)
        self._tallies = like.new_empty((kernels.SORT_BLOCKS, experts), dtype=torch.int32)
        self._activation = self._room_for_activations(batch.most_picks)
        self._results = like.new_empty((batch.most_picks, hidden))
        self._next_work = like.new_zeros(1, dtype=torch.int32)

    def _room_for_activations(self, picks: int) -> Tensor:
        return self.weights.down.new_empty((picks, self.weights.down.shape[2]))

    def run(self, chunk: int, ids: Tensor, pick_weights: Tensor, out: Tensor) -> None:
        batch, stream = self.batch, self.stream
        picks, span = chunk_of(self._sorted, batch, chunk), batch.picks[chunk]
        first_row = batch.chunks[chunk].start
        kernels.sort(
            stream, ids, pick_weights, picks, self._tallies,
            first_row=first_row, first_pick=span.start,
        )  # fmt: skip
        if len(picks.row_of):
            self._multiply(chunk, picks, self._preactivation[span])
        kernels.sum_picks(stream, self._results, picks.place_of, out)

    def _multiply(self, chunk: int, picks: Sorted, preactivation: Tensor) -> None:
        """Fill `preactivation` and `_results`."""
        weights, stream = self.weights, self.stream
        _, hidden, intermediate = weights.down.shape
        gemm(
            stream, "Up", picks, tile=self.tile, next_work=self._next_work,
            gathered=self.batch.x, b=matrices(weights.gate_up), n=intermediate, k=hidden,
            out=preactivation, activation=self._activation,
        )  # fmt: skip
        gemm(
            stream, "Down", picks, tile=self.tile, next_work=self._next_work,
            a=matrices(self._activation[: len(preactivation)]), b=matrices(weights.down),
            n=hidden, k=intermediate, out=self._results,
        )  # fmt: skip


class HopperBackward(Backward):
    """Holds the gate's gradient and the activation of every chunk until the weight gradients."""

    tile = 256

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
        _, hidden, intermediate = weights.down.shape
        self._preactivation, self._sorted = saved[0], Sorted(*saved[1:])
        rows = BOX + batch.total_picks  # see `windows`
        self._gate_grad = grad.new_empty((rows, 2 * intermediate))
        self._activation = grad.new_empty((rows, intermediate)) if wanted[1] else None
        self._results = grad.new_empty((batch.most_picks, hidden))
        parts = -(-intermediate // _DOT_COLUMNS)
        self._dots = grad.new_empty((max(1, batch.most_picks), parts), dtype=torch.float32)
        self._next_work = grad.new_zeros(1, dtype=torch.int32)

    def run(self, chunk: int, grad_x: Tensor, grad_pick_weights: Tensor) -> None:
        weights, stream = self.weights, self.stream
        _, hidden, intermediate = weights.down.shape
        picks, span = chunk_of(self._sorted, self.batch, chunk), self.batch.picks[chunk]
        shifted = slice(BOX + span.start, BOX + span.stop)
        if len(picks.row_of):
            gate_grad = self._gate_grad[shifted]
            gemm(
                stream, "GateGrad", picks, tile=self.tile, next_work=self._next_work,
                gathered=self.grad, b=matrices(weights.down), n=intermediate, k=hidden,
                preactivation=self._preactivation[span], out=gate_grad, dots=self._dots,
                activation=None if self._activation is None else self._activation[shifted],
            )  # fmt: skip
            gemm(
                stream, "InputGrad", picks, tile=self.tile, next_work=self._next_work,
                a=matrices(gate_grad), b=matrices(weights.gate_up),
                n=hidden, k=2 * intermediate, out=self._results,
            )  # fmt: skip
        kernels.sum_picks(
            stream, self._results, picks.place_of, grad_x, self._dots, grad_pick_weights
        )

    def weight_grads(self, scale: float) -> None:
        for product, gathered, wide, out in (
            ("UpGrad", self.batch.x, self._gate_grad, self.grads[0]),
            ("DownGrad", self.grad, self._activation, self.grads[1]),
        ):
            if out is not None and wide is not None:
                gemm(
                    self.stream, product, self._sorted, tile=self.tile, next_work=self._next_work,
                    gathered=gathered, b=windows(wide), m=gathered.shape[1], n=wide.shape[1],
                    out=out, scale=scale,
                )  # fmt: skip


class NarrowForward(HopperForward):
    """Twice as many tiles, for work that would leave SMs idle. The results have the same bits."""

    tile = 128


class NarrowBackward(HopperBackward):
    """The same."""

    tile = 128
