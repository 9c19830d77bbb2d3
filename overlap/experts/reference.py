"""The experts in plain PyTorch: the CPU path, the fallback, and the fused kernels' test oracle.

Nothing here waits for the device if the batch says how often each expert is picked. With a fixed
capacity it does not, and then the picks are counted here.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overlap._torch_private import sm_carveout
from overlap.cuda import Plan, Stream, driver
from overlap.experts.base import Backward, Batch, Copies, Forward, Shape, Split, Weights


def has_grouped_gemm(device: torch.device) -> bool:
    """Elsewhere PyTorch's grouped GEMM is itself a loop, and waits for the device first."""
    return device.type == "cuda" and driver.architecture(device) in ("sm_90a", "sm_100")


class _Groups:
    """Products over picks that are sorted by expert."""

    def __init__(self, experts: Tensor, counts: Sequence[int], weights: Weights) -> None:
        self._slices = [slice(*pair) for pair in pairwise([0, *accumulate(counts)])]
        self._ends = None
        down = weights.down
        if (
            has_grouped_gemm(down.device)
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

    def unpack(self, rows: Tensor, weights: Weights) -> Tensor:
        """Rows as they have arrived, in the weights' dtype."""
        return rows

    def usable(self, copies: Weights, own: Weights) -> Weights:
        """Copies of experts as they have arrived, in the form of the rank's own."""
        return copies

    def by_channels(self, picks: Tensor) -> Tensor:
        """For a product that sums over a pick's channels."""
        return picks

    def by_picks(self, picks: Tensor, counts: Sequence[int]) -> Tensor:
        """For one that sums over each expert's picks."""
        return picks


def _beside_the_comm_lane(stream: Stream) -> AbstractContextManager[None]:
    return sm_carveout(driver.sm_count(stream.device) - stream.sms)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _join(split: Split, tokens: slice, rows: slice) -> Tensor:
    """A chunk's rows, own tokens first."""
    own = split.own[tokens]
    return own if split.received is None else torch.cat([own, split.received[rows]])


def _part(joined: Tensor, split: Split, tokens: slice, rows: slice) -> None:
    """The reverse of `_join`."""
    own = tokens.stop - tokens.start
    split.own[tokens] = joined[:own]
    if split.received is not None:
        split.received[rows] = joined[own:]


def _sum_picks(results: Tensor, order: Tensor, rows: int, top_k: int) -> Tensor:
    """Add up each row's picks, in the order of the picks."""
    places = order.new_full((rows * top_k,), len(order))
    places[order] = torch.arange(len(order), device=order.device)
    padded = F.pad(results, (0, 0, 0, 1))
    total = _wide(results.new_zeros((rows, results.shape[1])))
    for column in places.view(-1, top_k).unbind(1):
        total += padded[column]
    return total


def _with_copies(own: Weights, copies: Copies | None, operands: Operands) -> Weights:
    """All experts in one stack. The fused kernels need no such copy."""
    if copies is None:
        return own
    pairs = zip(own.tensors(), operands.usable(copies.weights, own).tensors(), strict=True)
    stacks = [
        None if one is None or more is None else torch.cat([one, more]) for one, more in pairs
    ]
    return Weights.of(stacks, own.activation)


def _picks_of(counts: Sequence[Sequence[int]], chunk: int) -> slice:
    first = sum(map(sum, counts[:chunk]))
    return slice(first, first + sum(counts[chunk]))


class TorchForward(Forward):
    """Keeps each pick's pre-activation, weight, expert, and position in its chunk's [rows, k]."""

    wants_counts = True
    operands = Operands()

    def allocate(self) -> None:
        like, picks = self.weights.down, self.batch.picks
        self._counts: list[list[int]] = []
        self.saved = self._kept = (
            like.new_empty((picks, self.weights.gate_up.shape[1])),
            like.new_empty((picks, 1), dtype=torch.promote_types(like.dtype, torch.float32)),
            like.new_empty(picks, dtype=torch.int32),
            like.new_empty(picks, dtype=torch.int64),
            like.new_empty((self.shape.chunks, self.shape.experts), dtype=torch.int64),
        )

    def saved_for(self, batch: Batch) -> tuple[Tensor, ...]:
        return *(part[: batch.picks] for part in self.saved[:4]), *self.saved[4:]

    @classmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        shape.await_copies()
        plan.call(stream, cls._run, this, stream, chunk)

    def _sort(self, chunk: int, tokens: slice, rows: slice) -> tuple[Tensor, Tensor]:
        """The experts and the positions of the picks for which there is room. Counts them too."""
        shape, batch, count = self.shape, self.batch, self.shape.experts
        ids = self.ids.own[tokens] - shape.first_expert
        if self.ids.received is not None:
            ids = torch.cat([ids, self.ids.received[rows]])
        keys, positions = (
            torch.where((ids >= 0) & (ids < count), ids, count).flatten().sort(stable=True)
        )
        if batch.counts is None:
            room = min(batch.picks - sum(map(sum, self._counts)), batch.chunk_picks)
            self._kept[4][chunk] = keys[:room].bincount(minlength=count)[:count]
        self._counts.append(batch.counts[chunk] if batch.counts else self._kept[4][chunk].tolist())
        picks = sum(self._counts[chunk])
        # The clamp matters only for poisoned rows, which have fewer picks than were counted.
        return keys[:picks].clamp(max=count - 1), positions[:picks]

    def _run(self, stream: Stream, chunk: int) -> None:
        if chunk == 0:
            self._all = _with_copies(self.weights, self.copies, self.operands)
        weights, top_k = self._all, self.shape.top_k
        where = self.batch.slices(self.shape, chunk)
        with _beside_the_comm_lane(stream):
            keys, positions = self._sort(chunk, *where)
            picks = _picks_of(self._counts, chunk)
            preactivation, weight, experts, order = (part[picks] for part in self._kept[:4])
            experts.copy_(keys)
            order.copy_(positions)
            weight.copy_(_join(self.pick_weights, *where).reshape(-1, 1)[order])
            groups, rows = _Groups(experts, self._counts[chunk], weights), _join(self.x, *where)

            x = self.operands.unpack(rows[order // top_k], weights)
            first, second = weights.adapters()
            preactivation.copy_(groups.times(x, weights.gate_up.mT))
            if first:
                preactivation += first.forward(groups, x)
            if weights.gate_up_bias is not None:
                preactivation += weights.gate_up_bias[experts]
            activation = weights.activation.weighted(_wide(preactivation), weight).to(x.dtype)
            results = groups.times(self.operands.by_channels(activation), weights.down.mT)
            if second:
                results += second.forward(groups, activation)
            if weights.down_bias is not None:
                results += weights.down_bias[experts] * weight
            _part(_sum_picks(results, order, len(rows), top_k), self.out, *where)


class TorchBackward(Backward):
    """Works the activation out again from the pre-activation."""

    operands = Operands()

    def allocate(self) -> None:
        preactivation, batch = self.saved[0], self.batch
        in_use = self.shape.experts - self.shape.spare * self.shape.idle_slots
        self._counts = [counts[:in_use] for counts in batch.counts or self.saved[4].tolist()]
        self._grad_preactivation = torch.empty_like(preactivation)
        self._activation = preactivation.new_empty((batch.picks, self.weights.down.shape[2]))

    @classmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        shape.await_copies()
        plan.call(stream, cls._run, this, stream, chunk)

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
        plan.call(stream, cls._weight_grads, this, stream, wanted, scale)

    def _run(self, stream: Stream, chunk: int) -> None:
        if chunk == 0:
            self._all = _with_copies(self.weights, self.copies, self.operands)
        weights, top_k, picks = self._all, self.shape.top_k, _picks_of(self._counts, chunk)
        preactivation, weight, experts, order = (part[picks] for part in self.saved[:4])
        where = self.batch.slices(self.shape, chunk)
        with _beside_the_comm_lane(stream):
            groups, rows = _Groups(experts, self._counts[chunk], weights), _join(self.grad, *where)
            grad = self.operands.unpack(rows[order // top_k], weights)
            first, second = weights.adapters()
            grad_weighted = _wide(groups.times(grad, weights.down))
            if second:
                grad_weighted += second.backward(groups, grad)
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2),
            ):
                leaves = [one.detach().requires_grad_() for one in (_wide(preactivation), weight)]
                activation = weights.activation.weighted(*leaves)
            grad_leaf, grad_weight = torch.autograd.grad(activation, leaves, grad_weighted)
            self._grad_preactivation[picks] = grad_leaf
            self._activation[picks] = activation.detach()

            grad_weight = grad_weight[:, 0]
            if weights.down_bias is not None:
                grad_weight += (_wide(grad) * weights.down_bias[experts]).sum(1)
            grad_weights = grad_weight.new_zeros((len(rows), top_k))
            grad_weights.view(-1)[order] = grad_weight
            _part(grad_weights, self.grad_pick_weights, *where)
            grad_preactivation = self.operands.by_channels(self._grad_preactivation[picks])
            results = groups.times(grad_preactivation, weights.gate_up)
            if first:
                results += first.backward(groups, self._grad_preactivation[picks])
            _part(_sum_picks(results, order, len(rows), top_k), self.grad_x, *where)

    def _by_pick(self, split: Split, merged: Tensor) -> Tensor:
        """The row of each of the call's picks, in the `merged` order."""
        shape, order = self.shape, self.saved[3]
        chunks = [
            _join(split, *self.batch.slices(shape, c))[
                order[_picks_of(self._counts, c)] // shape.top_k
            ]
            for c in range(shape.chunks)
        ]
        return self.operands.unpack(torch.cat(chunks)[merged], self.weights)

    def _store(
        self, number: int, groups: _Groups, left: Tensor, right: Tensor, scale: float
    ) -> None:
        """Make one of the first four `grads`. A bias's is a product with one column."""
        own, adds = self.grads[number], number < 2 and self.adds[number]
        assert own is not None
        direct = not (adds or self.copies)
        out = own if direct else own.new_empty((len(self._counts[0]), *own.shape[1:]))
        groups.outer(left, right, out if number < 2 else out[..., None], scale)
        if not direct:
            (own.add_ if adds else own.copy_)(out[: len(own)])
        if self.copies and (slots := self.copies.grads[number]) is not None:
            slots.copy_(out[len(own) :])

    def _weight_grads(self, stream: Stream, wanted: Sequence[bool], scale: float) -> None:
        gate_up, down, gate_up_bias, down_bias = wanted[:4]
        (first, second), lora = self.weights.adapters(), self.grads[4:]
        counts = [sum(expert) for expert in zip(*self._counts, strict=True)]
        with _beside_the_comm_lane(stream):
            experts, merged = self.saved[2][: sum(counts)].sort(stable=True)
            groups = _Groups(experts, counts, self.weights)
            by_picks = partial(self.operands.by_picks, counts=counts)
            grad_preactivation = self._grad_preactivation[merged]
            if gate_up or first:
                x = self._by_pick(self.x, merged)
                if gate_up:
                    self._store(0, groups, by_picks(grad_preactivation), by_picks(x), scale)
                if first:
                    first.weight_grads(groups, x, grad_preactivation, lora[0], lora[1], scale)
                del x
            grad = self._by_pick(self.grad, merged)
            if down:
                self._store(1, groups, by_picks(grad), by_picks(self._activation[merged]), scale)
            if second:
                second.weight_grads(groups, self._activation[merged], grad, lora[2], lora[3], scale)
            if gate_up_bias:
                self._store(2, groups, grad_preactivation, grad.new_ones((len(merged), 1)), scale)
            if down_bias:
                self._store(3, groups, grad, self.saved[1][merged].to(grad.dtype), scale)
