"""What has to happen around every optimizer step.

Before it: an exchange fails on the device, long after the host has queued it. So the host waits
for the lanes, and the gradients of a failed exchange never reach the weights. After it: FP8
weights are out of date.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from overlap.errors import ConfigError
from overlap.runtime.engine import Engine
from overlap.runtime.sharding import Sharded, forget_quantized, name_layers

#: In the order in which they were made, which is the same on every rank.
_engines: weakref.WeakKeyDictionary[Engine, None] = weakref.WeakKeyDictionary()


def watch(engine: Engine) -> None:
    """Check `engine` before optimizer steps, for as long as it lives."""
    _install()
    _engines[engine] = None


def devices_in_use() -> set[torch.device]:
    """Those of this process's open runtimes."""
    return {engine.device for engine in list(_engines) if not engine.closed}


def pipeline_of(parameters: Iterable[Tensor]) -> DeviceMesh | None:
    """If these belong to a stage of a pipeline, its ranks."""
    ids = set(map(id, parameters))
    for engine in list(_engines):
        if engine.pipeline is not None and any(has_any(m, ids) for m in engine.modules):
            return engine.pipeline
    return None


def require_same_layers(parameters: Iterable[Tensor], action: str) -> None:
    """Before a reduction over these parameters' gradients: fail if ranks mean different layers."""
    has_grad = {id(p): p.grad is not None for p in parameters}
    given, used = set(has_grad), {key for key in has_grad if has_grad[key]}
    for engine in list(_engines):
        layers = [m for m in engine.modules if Sharded.of(m) and has_any(m, given)]
        if layers and not engine.closed:
            names = name_layers(m for m in layers if has_any(m, used))
            engine.stage.require_in_step(f"{action} of {names}")


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def parameter_ids(optimizer: Optimizer) -> set[int]:
    """The `id` of each parameter that the optimizer steps."""
    return {id(p) for group in optimizer.param_groups for p in group["params"]}


def has_any(module: nn.Module, parameters: set[int]) -> bool:
    """Whether the module has a parameter with one of these ids."""
    return any(id(parameter) in parameters for parameter in module.parameters())


def _refuse_bitsandbytes(optimizer: Optimizer) -> None:
    """Its kernels raise on a DTensor, when the parameters before it have been stepped."""
    if not any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__):
        return
    if any(isinstance(p, DTensor) for group in optimizer.param_groups for p in group["params"]):
        raise ConfigError(
            f"bitsandbytes' {type(optimizer).__name__} cannot step weights that are spread over "
            "the ranks. Where you create the optimizer, use torchao.optim.AdamW8bit; in "
            'TrainingArguments, optim="adamw_torch_8bit"'
        )


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    stepped = parameter_ids(optimizer)
    for engine in list(_engines):
        if engine.mesh is not None:
            _refuse_bitsandbytes(optimizer)
        # With frozen experts, or the user's own, we cannot tell which gradients came through us.
        suspect = (engine.ran_backward or engine.transport.health.captured) and not engine.closed
        if suspect or any(has_any(module, stepped) for module in engine.modules):
            engine.check()


def _after_step(*_: Any) -> None:
    # All of them: an optimizer may hold copies of the parameters, or adapters that are added on.
    for engine in list(_engines):
        for module in list(engine.modules):
            forget_quantized(module)
