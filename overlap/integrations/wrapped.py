"""What `replicate` and `fully_shard` return, for code that is given either."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from overlap._torch_private import uncompiled, uncompiled_name
from overlap.errors import ConfigError
from overlap.runtime.sharding import Sharded, expert_modules

#: The attributes in which PEFT's layers note which adapters are on.
ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP, `torch.compile` and Fabric's wrapper."""
    model = uncompiled(model)
    wraps = isinstance(model, DistributedDataParallel) or type(model).__name__ == "_FabricModule"
    return unwrap(model.module) if wraps else model  # type: ignore[arg-type]


def named_state(model: nn.Module, given: dict[str, Any] | None = None) -> dict[str, Any]:
    """The model's own tensors, or a `given` state dict of it, by their names in files."""
    state = model.state_dict(keep_vars=True) if given is None else given
    return {uncompiled_name(name): value for name, value in state.items()}


def is_wrapped(model: object) -> bool:
    """Whether it is a model with experts that one of the two has wrapped."""
    if not isinstance(model, nn.Module):
        return False
    outer = uncompiled(model)
    ours = isinstance(outer, FSDPModule) or hasattr(outer, "spares_experts")
    return ours and bool(expert_modules(outer))


def ranks_of(model: nn.Module) -> int:
    """How many ranks its runtime has. A model with no experts of ours has one."""
    return max((Sharded.on(m).engine.group.size for m in expert_modules(model)), default=1)


def is_spread(model: object) -> bool:
    """Whether it is a model whose runtime has several ranks."""
    return isinstance(model, nn.Module) and ranks_of(model) > 1


def is_mirrored(model: nn.Module) -> bool:
    """Whether it has the experts of only one of a mirror's ranks."""
    return any((Sharded.on(m).engine.config.mirror or 1) > 1 for m in expert_modules(model))


def refuse_a_mirror(model: nn.Module, advice: str = "") -> None:
    """Its files would lack experts, and could replace those of a whole model."""
    if is_mirrored(model):
        raise ConfigError(
            f"a mirror holds only one rank's experts, so it cannot save the model{advice}"
        )


def gather_outside_inference_mode(module: FSDPModule) -> None:
    """FSDP2 reuses the tensors that it first gathers into, so they must be ordinary ones."""
    with torch.inference_mode(False), torch.no_grad():
        module.unshard()


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 leaves gathered copies in the modules."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def fsdp_no_sync(model: FSDPModule) -> Iterator[None]:
    """DDP's `no_sync`, for FSDP2."""
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)
