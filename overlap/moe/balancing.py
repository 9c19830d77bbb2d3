"""After each optimizer step, the routers' biases move towards even loads."""

import functools
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from overlap.distributed import world
from overlap.moe.router import Router
from overlap.runtime.guard import has_any, parameter_ids

#: In the order in which they were built, which is the same on every rank.
_layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def watch_layer(layer: nn.Module) -> None:
    """Tell the layer's router of each optimizer step on the layer."""
    _install()
    _layers[next(_numbers)] = layer


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    stepped = parameter_ids(optimizer)
    layers = [layer for layer in list(_layers.values()) if has_any(layer, stepped)]
    end_step([part for layer in layers for part in layer.modules() if isinstance(part, Router)])


@torch.no_grad()
def end_step(routers: list[Router]) -> None:
    """Move each bias one step towards even loads, counted over its ranks, and reset the loads."""
    biased = [(r, r.bias) for r in routers if r.bias is not None and r.config.bias_step]
    if biased:
        loads = [
            torch.zeros_like(b, dtype=torch.int64) if r.load is None else r.load for r, b in biased
        ]
        everyones = torch.cat(loads)
        if (runtime := routers[0].runtime).engine.stage.size > 1:
            dist.all_reduce(everyones, group=world.stage_group(runtime.device, runtime.mesh))
        for (router, bias), load in zip(
            biased, everyones.split([len(b) for _, b in biased]), strict=True
        ):
            bias.add_((load.sum() - load * len(load)).sign(), alpha=router.config.bias_step)
    for router in routers:
        if router.load is not None:
            router.load.zero_()
