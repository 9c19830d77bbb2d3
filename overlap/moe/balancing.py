"""After each optimizer step, the routers' biases move towards even loads."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from overlap._torch_private import inside_another_step
from overlap.distributed import world
from overlap.moe.router import Router
from overlap.runtime import Runtime
from overlap.runtime.guard import has_any, parameter_ids
from overlap.runtime.sharding import expert_modules, local, name_layers


@dataclass
class _Optimizers:
    """What is known of those that step a layer."""

    any_seen: bool = False
    #: The last one that held its experts.
    of_experts: weakref.ref[Optimizer] | None = None


#: In the order in which they were built, which is the same on every rank.
_layers: weakref.WeakKeyDictionary[nn.Module, _Optimizers] = weakref.WeakKeyDictionary()
#: The `id` of each parameter that has been stepped since the outermost running step began.
_stepped: set[int] = set()


def watch_layer(layer: nn.Module) -> None:
    """Tell the layer's router of each optimizer step on the layer."""
    _install()
    _layers[layer] = _Optimizers()


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(_after_step)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """All ranks must come to the same layers here, though their optimizers may differ."""
    _stepped.update(parameter_ids(optimizer))
    if inside_another_step():  # as in ZeRO, whose inner optimizer has only this rank's share
        return
    held = [layer for layer in list(_layers) if has_any(layer, _stepped)]
    due = [layer for layer in held if _is_due(layer, optimizer)] if held else _copied(optimizer)
    _stepped.clear()
    by_runtime: dict[Runtime, list[tuple[nn.Module, Router]]] = {}
    for layer in due:
        for router in _routers(layer):
            by_runtime.setdefault(router.runtime, []).append((layer, router))
    for runtime, routers in by_runtime.items():
        _end_step(runtime, routers)


def _routers(layer: nn.Module) -> list[Router]:
    """Its one, unless the user has put another kind in its place."""
    return [part for part in layer.modules() if isinstance(part, Router)]


def _is_due(layer: nn.Module, optimizer: Optimizer) -> bool:
    """Of several optimizers, that of the experts counts: every rank has it, and all of it."""
    known, experts = _layers[layer], expert_modules(layer)
    known.any_seen = True
    if any(has_any(module, _stepped) for module in experts):
        known.of_experts = weakref.ref(optimizer)
        return True
    trained = any(p.requires_grad for module in experts for p in module.parameters())
    return not (trained and known.of_experts and known.of_experts())


def _copied(optimizer: Optimizer) -> list[nn.Module]:
    """The layers in training that no optimizer holds, but of whose weights this one has copies."""
    orphans = [
        layer
        for layer, known in list(_layers.items())
        if not known.any_seen and any(router.load is not None for router in _routers(layer))
    ]
    shapes = {p.shape for group in optimizer.param_groups for p in group["params"] if orphans}

    def is_copied(layer: nn.Module) -> bool:
        trained = [p for p in layer.parameters() if p.requires_grad]
        return bool(trained) and all(shapes & {p.shape, local(p).shape} for p in trained)

    return list(filter(is_copied, orphans))


@torch.no_grad()
def _end_step(runtime: Runtime, routers: list[tuple[nn.Module, Router]]) -> None:
    """Move each bias one step towards even loads, counted over its ranks, and reset the loads."""
    moved = {layer: r for layer, r in routers if r.bias is not None and r.config.bias_step}
    if biased := [(r, r.bias) for r in moved.values() if r.bias is not None]:
        loads = [
            torch.zeros_like(b, dtype=torch.int64) if r.load is None else r.load for r, b in biased
        ]
        everyones = torch.cat(loads)
        if runtime.engine.stage.size > 1:
            names = name_layers(experts for layer in moved for experts in expert_modules(layer))
            runtime.engine.stage.require_in_step(f"the bias step of {names}")
            dist.all_reduce(everyones, group=world.stage_group(runtime.device, runtime.mesh))
        for (router, bias), load in zip(
            biased, everyones.split([len(b) for _, b in biased]), strict=True
        ):
            bias.add_((load.sum() - load * len(load)).sign(), alpha=router.config.bias_step)
    for _, router in routers:
        if router.load is not None:
            router.load.zero_()
