"""The reference model that TRL's trainers load for themselves: each rank reads its own part."""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from overlap.errors import ConfigError
from overlap.integrations.hf import from_pretrained
from overlap.integrations.hf.convert import runtime_of
from overlap.integrations.trainer.part import TrainerPart
from overlap.integrations.wrapped import unwrap
from overlap.patching import changed
from overlap.runtime.sharding import local


def _load(stock: Callable[..., Any], policy: Any, name: str, *args: Any, **options: Any) -> Any:
    if args or "architecture" in options or name != policy.config.name_or_path:
        return stock(name, *args, **options)
    options.pop("device_map", None)
    return from_pretrained(name, runtime_of(policy), **{"dtype": "float32", **options})


def _fingerprint(stock: Callable[..., str], policy: Any, model: nn.Module) -> str:
    """It names a cache that the ranks share, so they must all get the same."""
    mine = {name: local(value) for name, value in model.state_dict().items()}
    digest = stock(SimpleNamespace(state_dict=lambda: mine))
    return "".join(runtime_of(policy).engine.stage.gather(digest, "hash the reference model"))


#: The functions of TRL's that cannot take a converted model, with what runs in their place.
_REPLACED: dict[str, Callable[..., Any]] = {
    "create_model_from_path": _load,
    "hash_module": _fingerprint,
}


class References(TrainerPart):
    """It goes before the user's class, so that it surrounds their `__init__`."""

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        if model is None:  # `model_init` makes it, which TRL's trainers do not take
            super().__init__(None, *args, **kwargs)
            return
        runtime_of(model)  # before TRL loads a model by its name
        if unwrap(model) is not model:
            raise ConfigError("the trainer wraps and compiles the model: pass it without those")
        modules = {sys.modules[kind.__module__] for kind in type(self).__mro__}
        with changed(
            (module, name, partial(ours, getattr(module, name), model))
            for module in modules
            for name, ours in _REPLACED.items()
            if module.__name__.startswith("trl.") and hasattr(module, name)
        ):
            super().__init__(model, *args, **kwargs)
