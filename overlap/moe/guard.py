"""What has to happen around every optimizer step.

Before it: an exchange fails on the device, long after the host has queued it. So the host waits
for the lanes, and the gradients of a failed exchange never reach the weights. After it: the
routers' biases move, and FP8 weights are out of date.
"""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from overlap.moe.engine import Engine
from overlap.moe.router import Router, end_step
from overlap.moe.sharding import forget_quantized

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
#: In the order in which they were built, which is the same on every rank.
_layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def watch(engine: Engine) -> None:
    """Check `engine` before optimizer steps, for as long as it lives."""
    _install()
    _engines.add(engine)


def watch_layer(layer: nn.Module) -> None:
    """Tell the layer's router of each optimizer step on the layer."""
    _layers[next(_numbers)] = layer


def pipeline_of(parameters: Iterable[Tensor]) -> DeviceMesh | None:
    """If these belong to a stage of a pipeline, its ranks."""
    ids = set(map(id, parameters))
    for engine in list(_engines):
        if engine.pipeline is not None and any(_has_any(m, ids) for m in engine.modules):
            return engine.pipeline
    return None


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _parameters(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in optimizer.param_groups for p in group["params"]}


def _has_any(module: nn.Module, parameters: set[int]) -> bool:
    return any(id(parameter) in parameters for parameter in module.parameters())


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    stepped = _parameters(optimizer)
    for engine in list(_engines):
        # With frozen experts, or the user's own, we cannot tell which gradients came through us.
        suspect = (engine.ran_backward or engine.transport.health.captured) and not engine.closed
        if suspect or any(_has_any(module, stepped) for module in engine.modules):
            engine.check()


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    stepped = _parameters(optimizer)
    # All of them: an optimizer may hold copies of the parameters, or adapters that are added on.
    for engine in list(_engines):
        for module in list(engine.modules):
            forget_quantized(module)
    layers = [layer for layer in list(_layers.values()) if _has_any(layer, stepped)]
    end_step([part for layer in layers for part in layer.modules() if isinstance(part, Router)])
