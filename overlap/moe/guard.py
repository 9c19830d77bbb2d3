"""Keeps the gradients of a failed exchange away from the weights.

An exchange fails on the device, long after the host has queued it. So before an optimizer steps
on parameters that depend on a runtime, the host waits for that runtime's lanes.
"""

import functools
import weakref
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from overlap.moe.engine import Engine

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def watch(engine: Engine) -> None:
    """Check `engine` before optimizer steps, for as long as it lives."""
    _install()
    _engines.add(engine)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for engine in list(_engines):
        ours = (p for module in engine.modules for p in module.parameters())
        # With frozen experts, or the user's own, we cannot tell which gradients came through us.
        if (engine.ran_backward and not engine.closed) or any(id(p) in stepped for p in ours):
            engine.check()
