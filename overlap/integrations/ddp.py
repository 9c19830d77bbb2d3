"""Data parallelism through PyTorch's DDP."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from overlap._torch_private import hide_from_ddp, uncompiled
from overlap.errors import ConfigError
from overlap.moe.sharding import expert_modules, local
from overlap.runtime import Runtime


class _ExpertReplicas:
    """Keeps the copies of each expert equal, as DDP does for the dense parameters."""

    def __init__(self, parameters: list[nn.Parameter], runtime: Runtime) -> None:
        #: Whether the last forward pass ran outside `no_sync`.
        self.reduces = True
        if runtime.replicas is None or runtime.replicas.size() == 1:
            return
        self._group = runtime.replicas.get_group()
        for parameter in parameters:
            with torch.no_grad():
                dist.broadcast(local(parameter), group=self._group, group_src=0)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._average)

    @torch.no_grad()
    def _average(self, parameter: Tensor) -> None:
        """A part that was averaged before is the same on all replicas, and so stays as it is."""
        if self.reduces and parameter.grad is not None:
            dist.all_reduce(local(parameter.grad).div_(self._group.size()), group=self._group)


class Replicated(DistributedDataParallel):
    """DDP for the dense parameters, with the experts averaged over their replicas alone."""

    def __init__(self, module: nn.Module, experts: _ExpertReplicas, **options: Any) -> None:
        super().__init__(module, **options)
        self._experts = experts

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._experts.reduces = self.require_backward_grad_sync
        return super().forward(*args, **kwargs)


class Alone(nn.Module):
    """What DDP looks like from outside, for a model with no dense gradient to average.

    The experts' replicas, if there are any, are averaged in every backward pass.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Has no effect."""
        return nullcontext()


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`."""
    model = uncompiled(model)
    return unwrap(model.module) if isinstance(model, DistributedDataParallel | Alone) else model


def _hide_experts(model: nn.Module) -> list[nn.Parameter]:
    """Keep DDP away from the experts' parameters, and return them."""
    experts = {id(p): p for module in expert_modules(model) for p in module.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in named if id(parameter) in experts]
    # In one place DDP puts a dot before the names of the root module's own parameters.
    hide_from_ddp(model, [*names, *(f".{name}" for name in names if "." not in name)])
    return list(experts.values())


def replicate(model: nn.Module, runtime: Runtime, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in DDP, which averages each gradient over the ranks that hold its parameter.

    Plain DDP would overwrite every rank's experts with rank 0's. Keywords go to DDP. With one rank
    the wrapper has DDP's `module` and `no_sync`, and does nothing.
    """
    if runtime.world_size == 1:
        return Alone(model)
    if "process_group" in ddp_options or "device_mesh" in ddp_options:
        raise ConfigError("replicate uses the runtime's ranks: give the runtime ep_size or mesh")
    experts = _hide_experts(model)
    replicas, hidden = _ExpertReplicas(experts, runtime), set(map(id, experts))
    if all(id(p) in hidden or not p.requires_grad for p in model.parameters()):
        return Alone(model)
    return Replicated(model, replicas, **ddp_options)
