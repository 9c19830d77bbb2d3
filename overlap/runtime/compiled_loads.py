"""The router's counting of loads as custom ops: `torch.compile` cannot trace a hook that counts.

Each op passes a tensor through, so that the compiler keeps the op, and in its own pass.
"""

from typing import Any

import torch
from torch import Tensor

from overlap.runtime.address import owner_at

_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("overlap::record_load", mutates_args=(), tags=_TAGS)
def record_load(output: Tensor, load: Tensor, address: Tensor, counts: bool) -> Tensor:
    """Set a router's `last_load`. If it `counts`, the result's gradient adds that to its `load`."""
    vars(owner_at(address))["last_load"] = load.clone()
    return output.clone()


@torch.library.custom_op("overlap::add_load", mutates_args=(), tags=_TAGS)
def _add_load(grad: Tensor, load: Tensor, address: Tensor) -> Tensor:
    owner_at(address)._add_load(load)
    return grad.clone()


@record_load.register_fake
@_add_load.register_fake
def _(passed: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(passed)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, load, address, ctx.counts = inputs
    ctx.save_for_backward(load, address)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _add_load(grad, *ctx.saved_tensors) if ctx.counts else grad, None, None, None


record_load.register_autograd(_backward, setup_context=_save)
