"""Runtimes for other frameworks, which name a process group and have no place to keep one."""

from typing import Any

import torch
from torch.distributed import ProcessGroup

from overlap.config import RuntimeConfig
from overlap.errors import ConfigError
from overlap.runtime.runtime import Runtime

_made: dict[tuple[ProcessGroup | None, RuntimeConfig], Runtime] = {}


def checked_settings(settings: dict[str, Any]) -> RuntimeConfig:
    """These frameworks scale the experts' gradients themselves, and start from their sum."""
    config = RuntimeConfig.parse({"expert_grads": "sum", **settings})
    if config.expert_grads != "sum":
        raise ConfigError("expert_grads must be sum, since the framework averages the gradients")
    return config


def new_runtime(group: ProcessGroup | None, settings: dict[str, Any]) -> Runtime:
    """All ranks of the job call it. With no group, each rank holds all the experts."""
    defaults: dict[str, Any] = {"expert_grads": "sum"}
    if torch.cuda.is_available():  # the framework has chosen the GPU
        defaults["device"] = f"cuda:{torch.cuda.current_device()}"
    if group is None:
        defaults["ep_size"] = 1
    return Runtime(group=group, **defaults | settings)


def runtime_for(group: ProcessGroup | None, settings: dict[str, Any]) -> Runtime:
    """The open runtime of a group with these settings, or else a new one."""
    key = (group, checked_settings(settings))
    if key not in _made or _made[key].engine.closed:
        _made[key] = new_runtime(group, settings)
    return _made[key]
