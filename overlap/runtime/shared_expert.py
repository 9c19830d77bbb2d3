"""The expert that every token gets. It needs no other rank, so it runs under the first dispatch.

It goes through the routed experts' kernels, as one expert that each token picks once. So it keeps
to the compute lane's SMs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from overlap import experts
from overlap.cuda import Plan, Stream
from overlap.experts import Split


def _sizes(
    weights: experts.Weights, tokens: int
) -> tuple[experts.Shape, experts.Weights, experts.Batch]:
    shape, batch = experts.own_rows_only(weights, tokens, top_k=1)
    return shape, weights, batch._replace(counts=[[tokens]])


def forward(
    path: experts.Path, weights: experts.Weights, x: Tensor, ids: Tensor
) -> experts.Forward:
    """Its result is `out.own`."""
    # Padding has no pick at all, and gets nothing from this expert either.
    real = (ids >= 0).any(1, keepdim=True).to(torch.promote_types(x.dtype, torch.float32))
    x_, ids_, real_, out = map(Split, (x, ids.new_zeros((len(x), 1)), real, torch.empty_like(x)))
    return path.forward(*_sizes(weights, len(x)), x_, ids_, real_, out)


def backward(
    path: experts.Path,
    weights: experts.Weights,
    x: Tensor,
    saved: Sequence[Tensor],
    grad: Tensor,
    wanted: Sequence[bool],
) -> experts.Backward:
    """Its results are `grad_x.own` and `grads`."""
    unused = grad.new_empty((len(x), 1), dtype=torch.promote_types(grad.dtype, torch.float32))
    x_, grad_, grad_x, grad_weights = map(Split, (x, grad, torch.empty_like(grad), unused))
    return path.backward(*_sizes(weights, len(x)), saved, x_, grad_, grad_x, grad_weights, wanted)


def wanted_of(shared: experts.Backward) -> tuple[bool, ...]:
    """Which of its tensors get a gradient."""
    return tuple([grad is not None for grad in shared.grads])


def lower_backward(plan: Plan, stream: Stream, shared: experts.Backward, this: Any) -> None:
    """Add all its gradients. `this` is a `Ref` of passes like `shared`."""
    shared.lower(plan, stream, shared.shape, this, 0)
    if any(wanted := wanted_of(shared)):
        shared.lower_weight_grads(plan, stream, shared.shape, this, wanted, 1.0)
