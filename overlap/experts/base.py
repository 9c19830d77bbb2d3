"""What every implementation of the experts takes and gives.

    R rows, k picks a row, P picks in all, H hidden, I intermediate, E local experts

A row's result is the sum over its picks of `down(activation(gate(x)) * up(x) * weight)`. Weighting
the activation, and not the output, means that the output need not be kept for backward.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from overlap.cuda import Stream

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


#: Makes the activations [P, I] from the first projection's output, row by row.
Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Gated:
    """The usual `Activation`: `activation(gate) * up`, with the gate's columns first."""

    activation: str

    def __call__(self, preactivation: Tensor) -> Tensor:
        gate, up = preactivation.chunk(2, dim=1)
        return ACTIVATIONS[self.activation](gate) * up


SWIGLU = Gated("silu")


@dataclass(frozen=True)
class Weights:
    """Some experts. A pass takes this rank's, in the rows' dtype."""

    gate_up: Tensor  # [E, 2I, H], gate rows first
    down: Tensor  # [E, H, I]
    gate_up_bias: Tensor | None = None  # [E, 2I]
    down_bias: Tensor | None = None  # [E, H]
    gate: Activation = SWIGLU
    #: What `Path.quantize` made of the two matrices, for a forward pass in FP8.
    quantized: tuple[Tensor, ...] = ()

    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of their gradients."""
        return self.gate_up, self.down, self.gate_up_bias, self.down_bias

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        """The same experts with each tensor changed."""
        first, second = (
            None if b is None else change(b) for b in (self.gate_up_bias, self.down_bias)
        )
        gate_up, down = change(self.gate_up), change(self.down)
        return Weights(gate_up, down, first, second, self.gate, self.quantized)


@dataclass(frozen=True)
class Batch:
    """One call's rows. A chunk of them need only be there when that chunk is run."""

    x: Tensor  # [R, H], or packed for FP8 experts
    top_k: int
    chunks: Sequence[slice]
    #: For each chunk, how often each expert is picked. None if only the device knows.
    counts: Sequence[Sequence[int] | None]
    #: The most picks that such a chunk can have, if not all that its rows could make.
    room: int | None = None

    @cached_property
    def picks(self) -> list[slice]:
        """Where each chunk's picks lie among all of them, sorted by chunk and then by expert."""
        sizes = (
            self.room or (rows.stop - rows.start) * self.top_k if counts is None else sum(counts)
            for rows, counts in zip(self.chunks, self.counts, strict=True)
        )
        return [slice(*pair) for pair in pairwise([0, *accumulate(sizes)])]

    @property
    def total_picks(self) -> int:
        """P."""
        return self.picks[-1].stop

    @property
    def most_picks(self) -> int:
        """The picks of the largest chunk."""
        return max(picks.stop - picks.start for picks in self.picks)


class Forward(ABC):
    """A forward pass. What outlives a chunk is allocated here, on the caller's stream."""

    #: Whether the host must know the batch's `counts`.
    needs_counts: ClassVar[bool]
    #: What the backward pass needs beside the batch and the weights.
    saved: tuple[Tensor, ...]

    def __init__(self, weights: Weights, batch: Batch, stream: Stream) -> None:
        self.weights, self.batch, self.stream = weights, batch, stream

    @abstractmethod
    def run(self, chunk: int, ids: Tensor, pick_weights: Tensor, out: Tensor) -> None:
        """Queue a chunk. `ids` (int32, -1 for none) and `pick_weights` are its [rows, k]."""


class Backward(ABC):
    """A backward pass, for the gradients `grad` of the rows' results, in the form of `batch.x`."""

    #: The gradients of `Weights.tensors()`, once `weight_grads` has run. None if not `wanted`.
    grads: list[Tensor | None]

    def __init__(
        self,
        weights: Weights,
        batch: Batch,
        stream: Stream,
        saved: Sequence[Tensor],
        grad: Tensor,
        wanted: Sequence[bool],
    ) -> None:
        self.weights, self.batch, self.stream = weights, batch, stream
        self.saved, self.grad = saved, grad
        self.grads = [
            weight.new_empty(weight.shape) if weight is not None and want else None
            for weight, want in zip(weights.tensors(), wanted, strict=True)
        ]

    @abstractmethod
    def run(self, chunk: int, grad_x: Tensor, grad_pick_weights: Tensor) -> None:
        """Queue a chunk's input gradients."""

    @abstractmethod
    def weight_grads(self, scale: float) -> None:
        """Queue the weights' gradients, times `scale`, after every chunk has run."""
