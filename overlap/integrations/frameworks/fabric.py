"""Lightning Fabric, with its `ddp` strategy or on one device."""

import functools
import importlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from overlap.errors import CheckpointError, ConfigError
from overlap.integrations.checkpoint import load_checkpoint, save_checkpoint
from overlap.integrations.whole_state import load_whole, on_rank_zero, taking_own_parts
from overlap.integrations.wrapped import (
    fsdp_no_sync,
    is_spread,
    is_wrapped,
    ranks_of,
    reshard,
    unwrap,
)
from overlap.patching import around, changed

#: What `fabric.save` writes in its folder: our checkpoint, and a file of Fabric's with the rest.
_FOLDER, _REST = "overlap", "rest.ckpt"
#: In that file. Our checkpoint knows the models and optimizers only by their order.
_KEYS = "overlap_keys"
Method = Callable[..., Any]


@functools.cache
def adapt_fabric(package: str) -> None:
    """From now on, for the whole process. Two packages hold the same code."""
    fabric, strategies = map(importlib.import_module, (package, f"{package}.strategies"))

    def setup(stock: Method, self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_spread(module):
            _check(module, self, isinstance(self.strategy, strategies.DDPStrategy))
        return stock(self, module, *args, **kwargs)

    around(fabric.Fabric, "setup", setup)
    around(fabric.Fabric, "setup_module", setup)
    around(fabric.Fabric, "no_backward_sync", _no_backward_sync)
    around(strategies.DDPStrategy, "setup_module", _setup_module)
    around(strategies.Strategy, "save_checkpoint", _save)
    around(strategies.Strategy, "load_checkpoint", _load)


def _check(model: nn.Module, fabric: Any, uses_ddp: bool) -> None:
    ranks = ranks_of(model)
    if not uses_ddp or fabric.world_size != ranks:
        raise ConfigError(
            f'experts that are spread over {ranks} ranks need Fabric(strategy="ddp") on as many, '
            f"not {type(fabric.strategy).__name__} on {fabric.world_size}. To shard the dense "
            "layers too, use overlap.fully_shard"
        )


def _setup_module(stock: Method, strategy: Any, module: nn.Module) -> Any:
    return module if is_wrapped(module) else stock(strategy, module)


def _no_backward_sync(stock: Method, fabric: Any, module: Any, enabled: bool = True) -> Any:
    inner = getattr(module, "module", None)
    if isinstance(inner, FSDPModule) and is_wrapped(inner):
        return fsdp_no_sync(inner) if enabled else nullcontext()
    return stock(fabric, module, enabled)


def _divide(state: dict[str, Any]) -> tuple[nn.Module, list[Optimizer], dict[str, Any]]:
    """The models as one, the optimizers, and the rest."""
    models = nn.ModuleList(unwrap(v) for _, v in sorted(state.items()) if isinstance(v, nn.Module))
    reshard(models)
    optimizers = [value for _, value in sorted(state.items()) if isinstance(value, Optimizer)]
    rest = {k: v for k, v in state.items() if not isinstance(v, nn.Module | Optimizer)}
    return models, optimizers, rest


def _keys(state: dict[str, Any]) -> list[list[str]]:
    """Those of the models, and those of the optimizers."""
    kinds = (nn.Module, Optimizer)
    return [sorted(key for key in state if isinstance(state[key], kind)) for kind in kinds]


def _save(
    stock: Method,
    strategy: Any,
    path: Any,
    state: dict[str, Any],
    storage_options: Any = None,
    filter: Any = None,
) -> None:
    """A folder, as under Fabric's FSDP. With a filter it is one file, of whole tensors."""
    if not any(is_spread(value) for value in state.values()):
        stock(strategy, path, state, storage_options, filter)
        return
    models, optimizers, rest = _divide(state)
    if filter:
        kept = strategy._convert_stateful_objects_in_state(state, filter)
        stock(strategy, path, on_rank_zero(kept, models) or {}, storage_options)
        return
    save_checkpoint(Path(path, _FOLDER), models, optimizers)
    stock(strategy, Path(path, _REST), {**rest, _KEYS: _keys(state)}, storage_options)


def _load_module(module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
    load_whole(module, state_dict, strict)


def _load(
    stock: Method, strategy: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not Path(path, _FOLDER).is_dir():
        objects = list(state.values()) if isinstance(state, dict) else [state]
        if not any(is_spread(one) or is_wrapped(one) for one in objects):
            return stock(strategy, path, state, *args, **kwargs)
        with (
            changed([(strategy, "load_module_state_dict", _load_module)]),
            taking_own_parts(*(one for one in objects if isinstance(one, Optimizer))),
        ):
            return stock(strategy, path, state, *args, **kwargs)
    if not isinstance(state, dict) or not any(isinstance(v, nn.Module) for v in state.values()):
        raise CheckpointError(
            f"{path} holds a model in parts: call fabric.load(path, state) on every rank, with "
            "the model in the dict `state`"
        )
    given = _keys(state)
    stored = stock(strategy, Path(path, _REST), None, *args, **kwargs).get(_KEYS, given)
    if given not in (stored, [stored[0], []]):
        raise CheckpointError(
            f"{path} holds the models {stored[0]} and the optimizers {stored[1]}, but the state "
            f"has {given[0]} and {given[1]}. Give it those models, and all the optimizers or none"
        )
    models, optimizers, rest = _divide(state)
    load_checkpoint(Path(path, _FOLDER), models, optimizers)
    remainder = stock(strategy, Path(path, _REST), rest, *args, **kwargs)
    remainder.pop(_KEYS, None)
    state.update(rest)
    return remainder
