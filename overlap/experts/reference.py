"""The experts in plain PyTorch: the CPU path, the fallback, and the fused kernels' reference.

The plan has put the group sizes on the host, so nothing here waits for the device. Only with a
fixed capacity has it not, and then they are counted here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from overlap._torch_private import sm_carveout
from overlap.cuda import Stream, driver
from overlap.experts.base import Backward, Batch, Forward, Weights


class _Groups:
    """Products over picks that are sorted by expert."""

    def __init__(self, experts: Tensor, counts: Sequence[int], weights: Weights) -> None:
        self._slices = [slice(*pair) for pair in pairwise([0, *accumulate(counts)])]
        self._ends = None
        down = weights.down
        # Elsewhere PyTorch's grouped GEMM is itself a loop, and waits for the device first.
        if (
            down.is_cuda
            and driver.architecture(down.device) in ("sm_90a", "sm_100")
            and down.dtype == torch.bfloat16
            and down.shape[1] % 8 == down.shape[2] % 8 == 0
            and len(counts) < 1024
            and len(experts) > 0
        ):
            every = torch.arange(len(counts), device=experts.device, dtype=experts.dtype)
            self._ends = torch.searchsorted(experts, every, right=True, out_int32=True)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its expert's matrix."""
        if self._ends is not None:
            return F.grouped_mm(rows, matrices, offs=self._ends)
        out = rows.new_empty((len(rows), matrices.shape[2]))
        for matrix, group in zip(matrices, self._slices, strict=True):
            torch.mm(rows[group], matrix, out=out[group])
        return out

    def outer(self, left: Tensor, right: Tensor, out: Tensor, scale: float) -> None:
        """For each expert, the sum of its picks' outer products."""
        if self._ends is not None and right.shape[1] > 1:
            torch.mul(F.grouped_mm(left.T, right, offs=self._ends), scale, out=out)
            return
        for matrix, group in zip(out, self._slices, strict=True):
            torch.mm(left[group].T, right[group], out=matrix)
        out.mul_(scale)


class Operands:
    """How rows enter a product. Here they do as they are; `reference_fp8` rounds them."""

    def gather(self, arrived: Tensor, rows: Tensor, weights: Weights) -> Tensor:
        """Some of the rows that have arrived, in the weights' dtype."""
        return arrived[rows]

    def by_channels(self, picks: Tensor) -> Tensor:
        """For a product that sums over a pick's channels."""
        return picks

    def by_picks(self, picks: Tensor, counts: Sequence[int]) -> Tensor:
        """For one that sums over each expert's picks."""
        return picks


@contextmanager
def _on(stream: Stream) -> Iterator[None]:
    with stream.use(), sm_carveout(driver.sm_count(stream.device) - stream.sms):
        yield


def _counted(ids: Tensor, weights: Weights) -> list[int]:
    """How often each expert is among `ids`."""
    count = len(weights.down)
    return torch.where(ids < 0, count, ids).flatten().bincount(minlength=count)[:count].tolist()


def _front(picks: slice, counts: Sequence[int]) -> slice:
    return slice(picks.start, picks.start + sum(counts))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum_picks(results: Tensor, order: Tensor, top_k: int, out: Tensor) -> None:
    """Add up each row's picks, in the order of the picks."""
    places = order.new_full((len(out) * top_k,), len(order))
    places[order] = torch.arange(len(order), device=order.device)
    padded = F.pad(results, (0, 0, 0, 1))
    total = _wide(torch.zeros_like(out))
    for column in places.view(-1, top_k).unbind(1):
        total += padded[column]
    out.copy_(total)


class TorchForward(Forward):
    """Keeps each pick's pre-activation, weight, expert, and position in its chunk's [rows, k]."""

    needs_counts = True
    operands = Operands()

    def __init__(self, weights: Weights, batch: Batch, stream: Stream) -> None:
        super().__init__(weights, batch, stream)
        like, picks = weights.down, batch.total_picks
        self.saved = self._kept = (
            like.new_empty((picks, weights.gate_up.shape[1])),
            like.new_empty((picks, 1), dtype=torch.promote_types(like.dtype, torch.float32)),
            like.new_empty(picks, dtype=torch.int32),
            like.new_empty(picks, dtype=torch.int64),
        )

    def run(self, chunk: int, ids: Tensor, pick_weights: Tensor, out: Tensor) -> None:
        batch, weights = self.batch, self.weights
        with _on(self.stream):
            last, counts = len(weights.down) - 1, batch.counts[chunk]
            if counts is None:
                counts = _counted(ids, weights)
                self._kept[2][batch.picks[chunk]] = last + 1
            picks = _front(batch.picks[chunk], counts)
            preactivation, weight, experts, order = (part[picks] for part in self._kept)
            keys, positions = torch.where(ids < 0, last + 1, ids).flatten().sort(stable=True)
            # The clamp matters only for poisoned rows, which have fewer picks than were planned.
            experts.copy_(keys[: len(order)].clamp(max=last))
            order.copy_(positions[: len(order)])
            weight.copy_(pick_weights.reshape(-1, 1)[order])
            groups = _Groups(experts, counts, weights)

            x = self.operands.gather(batch.x[batch.chunks[chunk]], order // batch.top_k, weights)
            preactivation.copy_(groups.times(x, weights.gate_up.mT))
            if weights.gate_up_bias is not None:
                preactivation += weights.gate_up_bias[experts]
            activation = (weights.gate(_wide(preactivation)) * weight).to(x.dtype)
            results = groups.times(self.operands.by_channels(activation), weights.down.mT)
            if weights.down_bias is not None:
                results += weights.down_bias[experts] * weight
            _sum_picks(results, order, batch.top_k, out)


class TorchBackward(Backward):
    """Works the activation out again from the pre-activation."""

    operands = Operands()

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
        self._counts = [
            _counted(saved[2][picks], weights) if counts is None else counts
            for picks, counts in zip(batch.picks, batch.counts, strict=True)
        ]
        self._grad_preactivation = torch.empty_like(saved[0])
        self._activation = saved[0].new_empty((batch.total_picks, weights.down.shape[2]))

    def run(self, chunk: int, grad_x: Tensor, grad_pick_weights: Tensor) -> None:
        batch, weights, counts = self.batch, self.weights, self._counts[chunk]
        picks = _front(batch.picks[chunk], counts)
        preactivation, weight, experts, order = (part[picks] for part in self.saved)
        with _on(self.stream):
            groups = _Groups(experts, counts, weights)
            arrived = self.grad[batch.chunks[chunk]]
            grad = self.operands.gather(arrived, order // batch.top_k, weights)
            grad_weighted = _wide(groups.times(grad, weights.down))
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2),
            ):
                leaf = _wide(preactivation).detach().requires_grad_()
                activation = weights.gate(leaf)
            (grad_leaf,) = torch.autograd.grad(activation, leaf, grad_weighted * weight)
            activation = activation.detach()
            self._grad_preactivation[picks] = grad_leaf
            self._activation[picks] = activation * weight

            grad_weight = (grad_weighted * activation).sum(1)
            if weights.down_bias is not None:
                grad_weight += (_wide(grad) * weights.down_bias[experts]).sum(1)
            grad_pick_weights.zero_().view(-1)[order] = grad_weight
            grad_preactivation = self.operands.by_channels(self._grad_preactivation[picks])
            results = groups.times(grad_preactivation, weights.gate_up)
            _sum_picks(results, order, batch.top_k, grad_x)

    def weight_grads(self, scale: float) -> None:
        batch, (_, weight, experts, order) = self.batch, self.saved
        gate_up, down, gate_up_bias, down_bias = self.grads
        with _on(self.stream):
            rows = order // batch.top_k
            for picks, chunk in zip(batch.picks, batch.chunks, strict=True):
                rows[picks] += chunk.start
            counts = [sum(expert) for expert in zip(*self._counts, strict=True)]
            experts, merged = (part[: sum(counts)] for part in experts.sort(stable=True))
            groups, rows = _Groups(experts, counts, self.weights), rows[merged]

            by_picks = partial(self.operands.by_picks, counts=counts)
            grad_preactivation = self._grad_preactivation[merged]
            grad = self.operands.gather(self.grad, rows, self.weights)
            if gate_up is not None:
                x = self.operands.gather(batch.x, rows, self.weights)
                groups.outer(by_picks(grad_preactivation), by_picks(x), gate_up, scale)
                del x
            if down is not None:
                groups.outer(by_picks(grad), by_picks(self._activation[merged]), down, scale)
            if gate_up_bias is not None:
                ones = grad.new_ones((len(rows), 1))
                groups.outer(grad_preactivation, ones, gate_up_bias[..., None], scale)
            if down_bias is not None:
                groups.outer(grad, weight[merged].to(grad.dtype), down_bias[..., None], scale)
