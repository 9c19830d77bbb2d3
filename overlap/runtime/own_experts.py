"""A user's own experts: their module sees plain tensors, and takes part in every backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from overlap._torch_private import map_tensors
from overlap.runtime.exchange import Dispatched
from overlap.runtime.sharding import Sharded, local

_LINK = "_overlap_link"


class _Lend(torch.autograd.Function):
    """Gives a link and the weights. Their gradients all come back at once, with zeros for any that
    was not used, so that every replica reduces the same ones in the same order.
    """

    @staticmethod
    def forward(ctx: Any, scale: float, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.scale = scale
        return weights[0].new_empty(0), *(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad if ctx.scale == 1 else grad * ctx.scale for grad in grads)


class _Tie(torch.autograd.Function):
    """`result`, whose backward pass reaches the `causes` even if it was not made from them."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *causes: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *(None for _ in ctx.needs_input_grad[1:])


def prepare(module: nn.Module) -> None:
    """Hook a module that has been sharded."""
    Sharded.on(module).users_own = True
    module.register_forward_pre_hook(_before)
    module.register_forward_hook(_after, with_kwargs=True, always_call=True)


def _places(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            yield owner, name, parameter


def _before(module: nn.Module, _: Any) -> None:
    """An instance attribute goes before a parameter of the same name."""
    trained = []
    for owner, name, parameter in _places(module):
        vars(owner)[name] = local(parameter)[...]
        if vars(owner)[name].requires_grad:
            trained.append((vars(owner), name))
    if trained:
        weights = (attributes[name] for attributes, name in trained)
        vars(module)[_LINK], *lent = _Lend.apply(Sharded.on(module).grad_scale(), *weights)
        for (attributes, name), weight in zip(trained, lent, strict=True):
            attributes[name] = weight


def _after(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """FSDP2 reduces when the inputs get their gradients, so those are tied too."""
    for owner, name, _ in _places(module):
        vars(owner).pop(name, None)
    if (link := vars(module).pop(_LINK, None)) is None:
        return result
    causes = [link]
    for given in (*args, *kwargs.values()):
        parts = (given.x, given.topk_weights) if isinstance(given, Dispatched) else (given,)
        causes += [part for part in parts if isinstance(part, Tensor)]
    return map_tensors(lambda x: _Tie.apply(x, *causes) if x.is_floating_point() else x, result)
