"""The FP8 recipe in plain PyTorch. It gives FP8's numbers, and none of its speed.

Every operand of the six products is rounded to FP8 and then multiplied in the layer's dtype, with
sums in fp32. The scales are powers of two, so that dtype holds the rounded numbers exactly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from overlap import fp8
from overlap.experts.base import Weights
from overlap.experts.reference import Operands, TorchBackward, TorchForward


def quantize_weights(
    gate_up: Tensor, down: Tensor, last: tuple[Tensor, ...] = (), changed: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The values and the exponents of each, in blocks of 128 x 128. Waits for `changed`."""
    if not last:
        return _quantize_stacks(gate_up, down)
    for old, new in zip(last, _quantize_stacks(gate_up, down), strict=True) if changed else ():
        old.data.copy_(new)
    return last


def _quantize_stacks(gate_up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
    stacks: list[Tensor] = []
    for matrices in (gate_up, down):
        values, exponents = zip(*(fp8.quantize(m, fp8.TILE) for m in matrices), strict=True)
        stacks += torch.stack(values), torch.stack(exponents)
    return tuple(stacks)


def _expanded(weights: Weights, quantized: Sequence[Tensor]) -> Weights:
    gate_up, down = torch.empty_like(weights.gate_up), torch.empty_like(weights.down)
    for matrices, stacks in ((gate_up, quantized[:2]), (down, quantized[2:])):
        for matrix, *parts in zip(matrices, *stacks, strict=True):
            matrix.copy_(fp8.expand(fp8.Quantized(*parts), matrix.dtype, fp8.TILE))
    return weights._replace(gate_up=gate_up, down=down)


def _without_matrices(weights: Weights, quantized: Sequence[Tensor]) -> Weights:
    return Weights.of([None, None, *weights.tensors()[2:]], weights.activation, tuple(quantized))


class _Rounded(Operands):
    def unpack(self, rows: Tensor, weights: Weights) -> Tensor:
        return fp8.unpack(rows, weights.down.shape[1], weights.down.dtype)

    def usable(self, copies: Weights, own: Weights) -> Weights:
        slots = len(copies.quantized[0])
        gate_up, down = (one.new_empty((slots, *one.shape[1:])) for one in own[:2])
        return _expanded(copies._replace(gate_up=gate_up, down=down), copies.quantized)

    def by_channels(self, picks: Tensor) -> Tensor:
        return fp8.rounded(picks)

    def by_picks(self, picks: Tensor, counts: Sequence[int]) -> Tensor:
        return torch.cat([fp8.rounded(group.T).T for group in picks.split(list(counts))])


class Fp8Forward(TorchForward):
    """Also keeps the quantised weights, so that the backward pass uses the same."""

    operands = _Rounded()

    @staticmethod
    def reads(weights: Weights) -> Weights:
        return _without_matrices(weights, weights.quantized)

    def allocate(self) -> None:
        self.weights = _expanded(self.weights, self.weights.quantized)
        super().allocate()
        self.saved = (*self._kept, *self.weights.quantized)


class Fp8Backward(TorchBackward):
    """The gradients pass straight through the rounding, to the parameters."""

    operands = _Rounded()

    @staticmethod
    def reads(weights: Weights, saved: Sequence[Tensor]) -> Weights:
        return _without_matrices(weights, saved[-4:])

    def allocate(self) -> None:
        self.weights = _expanded(self.weights, self.saved[-4:])
        super().allocate()
