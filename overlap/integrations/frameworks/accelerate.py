"""accelerate's `Accelerator`. Its lists of prepared objects have no public names."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from overlap._torch_private import uncompiled
from overlap.errors import CheckpointError, ConfigError
from overlap.integrations.checkpoint import has_checkpoint, load_checkpoint, save_checkpoint
from overlap.integrations.whole_state import load_whole, on_rank_zero, taking_own_parts
from overlap.integrations.wrapped import (
    fsdp_no_sync,
    is_spread,
    is_wrapped,
    ranks_of,
    refuse_a_mirror,
    reshard,
    unwrap,
)
from overlap.patching import around, changed
from overlap.runtime.sharding import expert_modules

#: In a folder of `save_state`: our checkpoint of all its models and optimizers.
_FOLDER = "overlap"
_PLUGINS = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}
Method = Callable[..., Any]


@functools.cache
def adapt_accelerate() -> None:
    """From now on, for the whole process."""
    from accelerate import Accelerator

    for method in (
        prepare,
        prepare_model,
        no_sync,
        get_state_dict,
        save_model,
        save_state,
        load_state,
    ):
        around(Accelerator, method.__name__, method)


def prepare(stock: Method, accelerator: Any, *objects: Any, **options: Any) -> Any:
    """Refuse what would shard the experts again."""
    if any(map(is_spread, objects)) and (plugin := _PLUGINS.get(accelerator.distributed_type.name)):
        raise ConfigError(
            f"accelerate's {plugin} plugin cannot take experts that are spread over the ranks: "
            "launch without it, and shard the model with overlap.fully_shard"
        )
    return stock(accelerator, *objects, **options)


def prepare_model(
    stock: Method,
    accelerator: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    """Mixed precision and compilation, with no DDP and no move."""
    if not is_wrapped(model):
        spread = is_spread(model)
        if spread and not evaluation_mode and any(p.requires_grad for p in model.parameters()):
            raise ConfigError(
                "accelerate would wrap the model in plain DDP, which cannot train experts that "
                "are spread over the ranks. Wrap it with overlap.replicate or overlap.fully_shard "
                "first; for transformers' Trainer, use overlap.adapt_trainer"
            )
        return stock(accelerator, model, device_placement, evaluation_mode or spread)
    ranks = ranks_of(model)
    if ranks != accelerator.num_processes:
        raise ConfigError(
            f"the runtime has {ranks} rank(s), but accelerate has {accelerator.num_processes}, so "
            "it would not divide the data among them. On CPUs, use Accelerator(cpu=True)"
        )
    wrapper, inner = uncompiled(model), unwrap(model)
    if wrapper is inner:
        return stock(accelerator, model, False, True)
    with changed([(accelerator, "_models", [])]):
        wrapper.module = stock(accelerator, wrapper.module, False, True)
    if model not in accelerator._models:
        accelerator._models.append(model)
    return model


def no_sync(stock: Method, accelerator: Any, model: nn.Module) -> Any:
    """accelerate knows FSDP2 only through its plugin."""
    if isinstance(inner := uncompiled(model), FSDPModule) and is_wrapped(model):
        return fsdp_no_sync(inner)
    return stock(accelerator, model)


def get_state_dict(stock: Method, accelerator: Any, model: nn.Module, unwrap: bool = True) -> Any:
    """As under accelerate's FSDP, every rank calls it, and all but the first get an empty one."""
    state = stock(accelerator, model, unwrap)
    return on_rank_zero(state, model) or {} if is_spread(model) or is_wrapped(model) else state


def save_model(stock: Method, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Its files have the names of a whole model's."""
    refuse_a_mirror(model)
    return stock(accelerator, model, *args, **kwargs)


def _prepared(accelerator: Any) -> tuple[nn.ModuleList, list[Any]]:
    """All models as one, and the optimizers."""
    models = nn.ModuleList(map(unwrap, accelerator._models))
    reshard(models)
    return models, [optimizer.optimizer for optimizer in accelerator._optimizers]


def _without_models(accelerator: Any) -> Any:
    return changed([(accelerator, "_models", []), (accelerator, "_optimizers", [])])


def save_state(stock: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """The schedulers, the random state and the rest stay accelerate's."""
    if not any(is_spread(model) for model in accelerator._models):
        return stock(accelerator, *args, **kwargs)
    models, optimizers = _prepared(accelerator)
    with _without_models(accelerator):
        folder = stock(accelerator, *args, **kwargs)
    save_checkpoint(Path(folder, _FOLDER), models, optimizers)
    return folder


def _load_file(model: nn.Module, path: Path, strict: bool = True, **_: Any) -> None:
    """In place of safetensors' `load_model`, which fails on a DTensor.

    Of weights that are tied, the file has one.
    """
    from safetensors.torch import load_file

    missing, unexpected = load_whole(model, load_file(path), strict=False)
    named = list(unwrap(model).named_parameters(remove_duplicate=False))
    loaded = {parameter for name, parameter in named if name not in missing}
    tied = {name for name, parameter in named if parameter in loaded}
    if strict and (unfit := [*sorted(set(missing) - tied), *unexpected]):
        raise CheckpointError(f"{path} does not fit the model: only one of them has {unfit[0]}")


def load_state(stock: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """From our checkpoint if the folder has one, and else from accelerate's whole tensors."""
    from accelerate import checkpointing

    if not any(expert_modules(model) for model in accelerator._models):
        return stock(accelerator, *args, **kwargs)
    models, optimizers = _prepared(accelerator)
    left = list(accelerator._optimizers)

    def load(listed: list[nn.Module], folder: str) -> None:
        if has_checkpoint(Path(folder, _FOLDER)):
            load_checkpoint(Path(folder, _FOLDER), models, optimizers)
            listed.clear()
            left.clear()

    with (
        changed([(accelerator, "_optimizers", left), (checkpointing, "load_model", _load_file)]),
        accelerator.register_load_state_pre_hook(load),
        taking_own_parts(*models, *optimizers),
    ):
        return stock(accelerator, *args, **kwargs)
