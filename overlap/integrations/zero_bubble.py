"""Refuses PyTorch's zero-bubble schedules where they would train wrongly in silence.

They compute the weights' gradients in a later pass, and add them to the parameters that the stage
has at that moment, with no hook called. So DDP reduces nothing, and an FSDP2 unit that has
resharded gets nothing.
"""

from typing import Any

import torch
from torch import nn

from overlap._torch_pipelining import in_schedule_that_splits_backward
from overlap._torch_private import Fsdp
from overlap.errors import ConfigError
from overlap.runtime import Runtime


def guard_stage(wrapped: nn.Module, runtime: Runtime) -> nn.Module:
    """Check each forward pass of a wrapped pipeline stage."""
    if runtime.pp_size > 1:
        wrapped.register_forward_pre_hook(_check)
    return wrapped


@torch.compiler.disable
def _check(wrapped: nn.Module, _: Any) -> None:
    if not torch.is_grad_enabled() or not in_schedule_that_splits_backward():
        return
    if isinstance(wrapped, nn.parallel.DistributedDataParallel):
        problem = "leaves DDP's gradients unaveraged"
    elif Fsdp(wrapped).reshards_after_forward():
        problem = "loses the gradients of FSDP2 units that reshard"
    else:
        return
    raise ConfigError(
        f"this schedule splits the backward pass, which {problem}: use overlap.dualpipev, a "
        "schedule with whole backward passes, or fully_shard with reshard_after_forward=False"
    )
