"""Data parallelism for everything but the experts."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from overlap._torch_private import hide_from_ddp
from overlap.moe import Experts
from overlap.runtime import Runtime


class _Alone(nn.Module):
    """What DDP looks like from outside, so that one script serves any number of ranks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()


def replicate(model: nn.Module, runtime: Runtime, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in DDP, which averages the dense gradients and leaves the experts alone.

    Plain DDP would overwrite every rank's experts with rank 0's. Keywords go to DDP. With one rank,
    or no dense parameter to train, the wrapper has DDP's `module` and `no_sync` and does nothing.
    """
    experts = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, Experts)
        for parameter in module.parameters()
    }
    if runtime.world_size == 1 or all(
        id(parameter) in experts or not parameter.requires_grad for parameter in model.parameters()
    ):
        return _Alone(model)
    named = model.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in named if id(parameter) in experts]
    # In one place DDP puts a dot before the names of the root module's own parameters.
    hide_from_ddp(model, [*names, *(f".{name}" for name in names if "." not in name)])
    return DistributedDataParallel(model, **ddp_options)
