"""Data parallelism through PyTorch's DDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from overlap._torch_private import ensure_grad_hook, hide_from_ddp, uncompiled
from overlap.distributed import world
from overlap.errors import ConfigError, require_types
from overlap.runtime import Runtime
from overlap.runtime.sharding import Sharded, expert_modules, expert_parameter_ids, local


@torch.no_grad()
def _broadcast(tensors: list[Tensor], group: dist.ProcessGroup | None) -> None:
    for tensor in tensors:
        dist.broadcast(local(tensor), group=group, group_src=0)


class _ExpertReplicas:
    """Keeps the copies of each expert equal, as DDP does for the dense parameters."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        self.reduces = True
        self._modules: list[nn.Module] = []
        if runtime.replicas is not None and runtime.replicas.size() > 1:
            self._modules, self._group = expert_modules(model), runtime.replicas.get_group()
            _broadcast([p for module in self._modules for p in module.parameters()], self._group)

    def before_forward(self, reduces: bool) -> None:
        """Each time, since experts may have been moved or unfrozen."""
        self.reduces = reduces
        for module in self._modules:
            for parameter in module.parameters():
                if parameter.requires_grad:
                    ensure_grad_hook(parameter, self._average)

    @torch.no_grad()
    def _average(self, parameter: Tensor) -> None:
        """A part that was averaged before is the same on all replicas, and so stays as it is."""
        if self.reduces and parameter.grad is not None:
            dist.all_reduce(local(parameter.grad).div_(self._group.size()), group=self._group)


class Replicated(DistributedDataParallel):
    """DDP for the dense parameters, with the experts averaged over their replicas alone."""

    #: Any DDP without this is refused.
    spares_experts = True

    def __init__(self, module: nn.Module, replicas: _ExpertReplicas, **options: Any) -> None:
        super().__init__(module, **options)
        self.replicas = replicas

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""
        self.replicas.before_forward(self.require_backward_grad_sync)
        return super().forward(*args, **kwargs)


class Alone(nn.Module):
    """What DDP looks like from outside, for a model with no dense gradient to average."""

    def __init__(self, module: nn.Module, replicas: _ExpertReplicas) -> None:
        super().__init__()
        self.module, self.replicas = module, replicas
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""
        self.replicas.before_forward(self.require_backward_grad_sync)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The experts' replicas are not averaged for forward passes in this context."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`."""
    model = uncompiled(model)
    return unwrap(model.module) if isinstance(model, DistributedDataParallel | Alone) else model


def _hide(model: nn.Module, experts: set[int]) -> None:
    """Keep DDP away from the parameters with these ids."""
    named = model.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in named if id(parameter) in experts]
    # In one place DDP puts a dot before the names of the root module's own parameters.
    hide_from_ddp(model, [*names, *(f".{name}" for name in names if "." not in name)])


def check_wrappable(model: nn.Module, runtime: Runtime, wrappers: tuple[type, ...] = ()) -> None:
    """Refuse a model that is in DDP or one of the `wrappers`, or is spread over other ranks."""
    require_types(model=(model, nn.Module), runtime=(runtime, Runtime))
    if any(isinstance(m, (DistributedDataParallel, Alone, *wrappers)) for m in model.modules()):
        raise ConfigError("the model is wrapped already: use replicate or fully_shard, once")
    if any(Sharded.on(experts).engine.mesh != runtime.mesh for experts in expert_modules(model)):
        raise ConfigError("the model's experts are spread by another runtime: pass that one")


def refuse_adapters_on_experts(model: nn.Module) -> None:
    """PEFT adds such an adapter to the whole weight, which no rank has."""
    for name, module in model.named_modules():
        if hasattr(module, "lora_A") and expert_modules(module):
            raise ConfigError(
                f"LoRA on the experts ({name}) is not supported: list only dense layers in "
                'target_modules, and do not use "all-linear" or target_parameters'
            )


def replicate(model: nn.Module, runtime: Runtime, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in DDP, which averages each gradient over the ranks that hold its parameter.

    Plain DDP takes every parameter for a copy of rank 0's. Keywords go to DDP. With one rank
    the wrapper has DDP's `module` and `no_sync`, and does nothing.
    """
    if "process_group" in ddp_options or "device_mesh" in ddp_options:
        raise ConfigError("replicate uses the runtime's ranks: give the runtime ep_size or mesh")
    check_wrappable(model, runtime, (FSDPModule,))
    replicas = _ExpertReplicas(model, runtime)
    if runtime.engine.stage.size == 1:
        return Alone(model, replicas)
    refuse_adapters_on_experts(model)
    experts = expert_parameter_ids(model)
    _hide(model, experts)
    dense = [t for t in (*model.parameters(), *model.buffers()) if id(t) not in experts]
    group = world.stage_group(runtime.device, runtime.mesh)
    if any(tensor.requires_grad for tensor in dense):
        return Replicated(model, replicas, process_group=group, **ddp_options)
    _broadcast(dense, group)
    return Alone(model, replicas)
