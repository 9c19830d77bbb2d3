"""LoRA on a projection, in plain PyTorch. The adapter's product is never added to the matrix.

So the matrix is not copied, and needs no gradient. Nothing is kept for the backward pass: the
narrow products cost little, and are worked out again.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

#: The TMA and PyTorch's grouped GEMM need rows of whole 16 bytes.
RANK_MULTIPLE = 8


class Products(Protocol):
    """Over picks that are sorted by expert."""

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its expert's matrix."""

    def outer(self, left: Tensor, right: Tensor, out: Tensor, scale: float) -> None:
        """For each expert, the sum of its picks' outer products."""


class Adapter(NamedTuple):
    """The projection's matrices [E, out, in] act as if `b @ a` were added to them.

    Both are contiguous, and r is a multiple of `RANK_MULTIPLE`.
    """

    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r], times LoRA's scaling

    def forward(self, groups: Products, x: Tensor) -> Tensor:
        """Its part of the projection's output."""
        return groups.times(groups.times(x, self.a.mT), self.b.mT)

    def backward(self, groups: Products, grad: Tensor) -> Tensor:
        """Its part of the input's gradient."""
        return groups.times(groups.times(grad, self.b), self.a)

    def weight_grads(
        self,
        groups: Products,
        x: Tensor,
        grad: Tensor,
        grad_a: Tensor | None,
        grad_b: Tensor | None,
        scale: float,
    ) -> None:
        """Fill those of its own gradients that are wanted."""
        if grad_a is not None:
            groups.outer(groups.times(grad, self.b), x, grad_a, scale)
        if grad_b is not None:
            groups.outer(grad, groups.times(x, self.a.mT), grad_b, scale)
