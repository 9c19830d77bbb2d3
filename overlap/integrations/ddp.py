"""Data parallelism through PyTorch's DDP."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from overlap._torch_private import hide_from_ddp, listen_to_reducers
from overlap.distributed import world
from overlap.errors import ConfigError, require_types
from overlap.integrations.frameworks import adapt_frameworks
from overlap.integrations.layout import Layout
from overlap.integrations.replicas import Replicas, broadcast
from overlap.integrations.zero_bubble import guard_stage
from overlap.runtime import Runtime
from overlap.runtime.sharding import Sharded, expert_modules, expert_parameter_ids, name_layers

#: The wrappers whose experts have replicas.
_with_replicas: weakref.WeakSet["_Wrapper"] = weakref.WeakSet()


def _on_prepare_for_backward(reducer: object) -> None:
    for wrapper in list(_with_replicas):
        if wrapper.reducer is reducer and wrapper.replicas is not None:
            wrapper.replicas.arm()


class _Wrapper(DistributedDataParallel):
    """Averages what DDP cannot over its replicas, in each backward in which DDP reduces."""

    #: Any DDP without this is refused.
    spares_experts = True
    replicas: Replicas | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""
        if self.replicas is None or not torch.is_grad_enabled():
            return self._call_model(*args, **kwargs)
        self._before_forward(self.replicas)
        return self.replicas.after_forward(self._call_model(*args, **kwargs))

    def _call_model(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    @torch.compiler.disable
    def _before_forward(self, replicas: Replicas) -> None:
        # Pipeline schedules run each forward under `no_sync`, and then arm the reducer themselves.
        listen_to_reducers(_on_prepare_for_backward)
        _with_replicas.add(self)
        replicas.before_forward(self.require_backward_grad_sync)


class Replicated(_Wrapper):
    """DDP for the dense parameters, with the experts averaged over their replicas alone."""

    def __init__(self, module: nn.Module, replicas: Replicas | None, **options: Any) -> None:
        super().__init__(module, **options)
        self.replicas = replicas


class _IdleReducer:
    def prepare_for_backward(self, _: object) -> None:
        _on_prepare_for_backward(self)


class Alone(_Wrapper):
    """For a model with no dense gradient to average, which DDP itself would refuse or slow down.

    It is of DDP's class, since that is how PyTorch and other libraries find the model inside.
    """

    find_unused_parameters = static_graph = False
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__

    def __init__(self, module: nn.Module, replicas: Replicas | None) -> None:
        nn.Module.__init__(self)
        self.module, self.replicas = module, replicas
        self.reducer: Any = _IdleReducer()
        self.require_backward_grad_sync = True

    def _call_model(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def register_comm_hook(self, state: object, hook: object) -> None:
        """No dense gradient travels, so the hook is never called."""

    def join(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        """There is no collective of DDP's to stand in for."""
        return nullcontext()


def _hide(model: nn.Module, spread: set[int]) -> None:
    """Keep DDP away from the parameters with these ids."""
    named = model.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in named if id(parameter) in spread]
    # In one place DDP puts a dot before the names of the root module's own parameters.
    hide_from_ddp(model, [*names, *(f".{name}" for name in names if "." not in name)])


def check_wrappable(model: nn.Module, runtime: Runtime, wrappers: tuple[type, ...] = ()) -> None:
    """Refuse a model that is in DDP or one of the `wrappers`, or is spread over other ranks.

    Make the training frameworks ready for any other.
    """
    require_types(model=(model, nn.Module), runtime=(runtime, Runtime))
    if any(isinstance(m, (DistributedDataParallel, *wrappers)) for m in model.modules()):
        raise ConfigError("the model is wrapped already: use replicate or fully_shard, once")
    if any(Sharded.on(experts).engine.mesh != runtime.mesh for experts in expert_modules(model)):
        raise ConfigError("the model's experts are spread by another runtime: pass that one")
    adapt_frameworks()


def refuse_adapters_on_experts(model: nn.Module) -> None:
    """Unless we have taken it over, PEFT adds an adapter to the whole weight, which no rank has."""
    for name, module in model.named_modules():
        if hasattr(module, "lora_A") and not Sharded.of(module) and expert_modules(module):
            raise ConfigError(
                f"LoRA on the experts ({name}) needs a transformers model that was converted "
                "before get_peft_model. For other experts, list only dense layers in "
                'target_modules, and do not use "all-linear" or target_parameters'
            )


def replicate(model: nn.Module, runtime: Runtime, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in DDP, which averages each gradient over the ranks that hold its parameter.

    Plain DDP takes every parameter for a copy of rank 0's. Keywords go to DDP. With one rank
    the wrapper is of DDP's class too, and does nothing.
    """
    if "process_group" in ddp_options or "device_mesh" in ddp_options:
        raise ConfigError("replicate uses the runtime's ranks: give the runtime ep_size or mesh")
    check_wrappable(model, runtime, (FSDPModule,))
    if runtime.engine.stage.size == 1:
        return Alone(model, None)
    refuse_adapters_on_experts(model)
    runtime.engine.stage.require_in_step(f"replicate of {name_layers(expert_modules(model))}")
    layout = Layout(model, runtime)
    replicas = Replicas.of(model, runtime, layout)
    spread = expert_parameter_ids(model) | set(map(id, layout.parallel_parameters()))
    _hide(model, spread)
    dense = [t for t in (*model.parameters(), *model.buffers()) if id(t) not in spread]
    group = world.stage_group(runtime.device, runtime.mesh)
    if any(tensor.requires_grad for tensor in dense):
        wrapper = Replicated(model, replicas, process_group=group, **ddp_options)
        return guard_stage(wrapper, runtime)
    broadcast(dense, group)
    alone = Alone(model, replicas)
    return guard_stage(alone, runtime) if replicas else alone
