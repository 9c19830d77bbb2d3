"""Notices when PEFT wraps a converted model, whoever calls it: TRL's trainers do so themselves."""

import functools
import sys
from types import MethodType
from typing import Any

from torch import nn
from torch.distributed import get_world_size
from torch.distributed.fsdp import FSDPModule

from overlap.integrations.hf.adapters import as_peft_stores, spread_adapters
from overlap.integrations.hf.saving import save_pretrained
from overlap.integrations.late_parameters import too_late
from overlap.integrations.wrapped import refuse_a_mirror
from overlap.runtime.sharding import Sharded, expert_modules, expert_parameter_ids


@functools.cache
def watch_for_adapters() -> None:
    """From now on, for the whole process."""
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (
        name not in ("base_layer", "base_model", "model")
        or child is None
        or "peft" not in sys.modules
    ):
        return
    import peft

    adapts = isinstance(parent, peft.PeftModel | peft.tuners.tuners_utils.BaseTuner)
    if adapts and isinstance(child, FSDPModule) and expert_modules(child) and get_world_size() > 1:
        raise too_late("PEFT's adapter")
    if isinstance(parent, peft.PeftModel) and expert_modules(child):
        vars(parent)["save_pretrained"] = MethodType(_save_pretrained, parent)
    elif isinstance(parent, peft.tuners.lora.ParamWrapper) and Sharded.of(child):
        from overlap.integrations.hf.lora import take_over

        take_over(parent, child)


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT's own would write the experts' adapters in a shape that it cannot load."""
    ours = expert_parameter_ids(model)
    names = (name for name, parameter in model.named_parameters() if id(parameter) in ours)
    if any(f".{adapter}." in name for name in names for adapter in model.peft_config):
        refuse_a_mirror(model)
    if not spread_adapters(model) and not isinstance(model, FSDPModule):
        return type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if (state := kwargs.pop("state_dict", None)) is not None:
        return type(model).save_pretrained(
            model, save_directory, *args, state_dict=as_peft_stores(model, state), **kwargs
        )
    kwargs.pop("is_main_process", None)
    return save_pretrained(model, save_directory, **kwargs)


def load_adapter_method(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' own would cut the experts' adapters up as if they had the stored shape."""
    from overlap.integrations.hf.lora import whole_new_adapters

    with whole_new_adapters(model):
        return type(model).load_adapter(model, *args, **kwargs)
