"""Refuses to train parameters that a model was given after FSDP2 had taken it.

FSDP2 does not average their gradients, so each rank would train a copy of its own.
"""

import functools
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from overlap.errors import ConfigError

#: How many modules and parameters have been assigned to modules in this process.
_assignments = 0


def too_late(what: str) -> ConfigError:
    """The refusal of a parameter or an adapter."""
    return ConfigError(
        f"{what} came after fully_shard, so FSDP2 would not average its gradients. Load the model "
        "without fully_shard, add the adapters or layers, and then shard it. To go on from a "
        "trainer's model, save that and load it again"
    )


def _count(*_: object) -> None:
    global _assignments
    _assignments += 1


@functools.cache
def _count_assignments() -> None:
    nn.modules.module.register_module_module_registration_hook(_count)
    nn.modules.module.register_module_parameter_registration_hook(_count)


class _Watch:
    """Walking a large model takes milliseconds, so it does so only after an assignment."""

    def __init__(self, model: nn.Module) -> None:
        self._known = {
            module: {name for name, _ in module.named_parameters("", False, False)}
            for module in model.modules()
        }
        self._clean_at = _assignments

    def _late_in(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Parameter]]:
        if isinstance(module, FSDPModule) and module not in self._known:
            return  # the user has sharded it
        for name, parameter in module.named_parameters(recurse=False):
            if name not in self._known.get(module, ()):
                yield path + name, parameter
        for name, child in module.named_children():
            yield from self._late_in(child, f"{path}{name}.")

    @torch.compiler.disable
    def before_forward(self, model: nn.Module, _: object) -> None:
        if self._clean_at == _assignments:
            return
        late = list(self._late_in(model, ""))
        if not late:
            self._clean_at = _assignments
        for name, parameter in late:
            if parameter.requires_grad and torch.is_grad_enabled():
                raise too_late(name)


def _add_adapter(model: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT cannot wrap sharded experts. A dense adapter works as long as it is not trained."""
    if getattr(peft_config, "target_parameters", None):
        raise too_late(f"the adapter {adapter_name}")
    return type(model).add_adapter(model, adapter_name, peft_config, *args, **kwargs)


def refuse_late_parameters(model: nn.Module) -> None:
    """For a model that has just been sharded over several ranks."""
    _count_assignments()
    model.register_forward_pre_hook(_Watch(model).before_forward, prepend=True)
    if hasattr(model, "get_base_model"):  # PEFT's
        vars(model)["add_adapter"] = MethodType(_add_adapter, model)
