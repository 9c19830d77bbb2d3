"""When the experts' weight gradients may be added straight into `.grad`.

That spares a tensor of the weights' size, and a pass over three. Autograd then gets no gradient for
the parameter, so it is done only where autograd would have done nothing else with one.
"""

from torch import Tensor, nn

from overlap._torch_private import backward_fills_every_grad, has_grad_hooks
from overlap.runtime.sharding import local


def total_of(parameter: nn.Parameter, weight: Tensor) -> Tensor | None:
    """In a backward pass: where the gradient of `weight`, this rank's part of it, can be added."""
    if (grad := parameter.grad) is None:
        return None
    if not parameter.requires_grad or has_grad_hooks(parameter) or not backward_fills_every_grad():
        return None
    if getattr(grad, "placements", None) != getattr(parameter, "placements", None):
        return None
    total = local(grad)
    alike = type(total) is Tensor and (total.dtype, total.shape) == (weight.dtype, weight.shape)
    usable = alike and not total.is_sparse and total.is_contiguous() and total.data_ptr() % 16 == 0
    return total if usable and not total.requires_grad else None
