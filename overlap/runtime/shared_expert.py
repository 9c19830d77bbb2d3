"""The expert that every token gets. It needs no other rank, so it runs under the first dispatch.

It goes through the routed experts' kernels, as one expert that each token picks once. So it keeps
to the compute lane's SMs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from overlap import experts
from overlap.cuda import Stream


def _batch(x: Tensor) -> experts.Batch:
    return experts.Batch(x, 1, [slice(0, len(x))], [[len(x)]])


class SharedForward:
    """Allocates on the caller's stream; `run` queues the work on `stream`."""

    def __init__(
        self, path: experts.Path, weights: experts.Weights, x: Tensor, ids: Tensor, stream: Stream
    ) -> None:
        self._pass = path.forward(weights, _batch(x), stream)
        self._ids = ids.new_zeros((len(x), 1), dtype=torch.int32)
        # Padding has no pick at all, and gets nothing from this expert either.
        self._weights = (
            (ids >= 0).any(1, keepdim=True).to(torch.promote_types(x.dtype, torch.float32))
        )
        self.out = torch.empty_like(x)
        self.saved = (x, *self._pass.saved)

    def run(self) -> None:
        """Fill `out`."""
        self._pass.run(0, self._ids, self._weights, self.out)


class SharedBackward:
    """The same for the gradients."""

    def __init__(
        self,
        path: experts.Path,
        weights: experts.Weights,
        saved: Sequence[Tensor],
        grad: Tensor,
        wanted: Sequence[bool],
        stream: Stream,
    ) -> None:
        self._pass = path.backward(weights, _batch(saved[0]), stream, saved[1:], grad, wanted)
        self._unused = grad.new_empty(
            (len(grad), 1), dtype=torch.promote_types(grad.dtype, torch.float32)
        )
        self.grad_x, self.grads = torch.empty_like(grad), self._pass.grads

    def run(self) -> None:
        """Fill `grad_x` and `grads`."""
        self._pass.run(0, self.grad_x, self._unused)
        if any(grad is not None for grad in self.grads):
            self._pass.weight_grads(1.0)
