"""Writing a model that is spread over the ranks, as stock transformers opens it."""

import inspect
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from overlap.errors import ConfigError, require_types
from overlap.integrations.checkpoint.pretrained import replace_model
from overlap.integrations.checkpoint.team import gathered
from overlap.integrations.hf.adapters import adapter_state, as_peft_stores, whole_prompts
from overlap.integrations.hf.gathering import on_first_rank
from overlap.integrations.hf.transformers_private import writing_with
from overlap.integrations.hf.weight_files import WEIGHTS_FILE, write_weights
from overlap.integrations.wrapped import named_state, refuse_a_mirror, unwrap


def save_pretrained(model: nn.Module, directory: str | os.PathLike[str], **options: Any) -> None:
    """Write a folder that stock transformers opens; for a PEFT model, its adapters.

    Every rank calls it. Rank 0 fetches and writes the weights a few megabytes at a time.
    Keywords go to the model's own `save_pretrained`.
    """
    require_types(model=(model, nn.Module))
    inner: Any = unwrap(model)
    if not hasattr(inner, "save_pretrained"):
        raise ConfigError(f"{type(inner).__name__} is no transformers model: use save_checkpoint")
    refuse_a_mirror(inner)
    given = options.pop("state_dict", None)

    def write(state: dict[str, Any], kept: Sequence[str] = ()) -> None:
        save = partial(inner.save_pretrained, state_dict=state, **options)
        replace_model(Path(directory), lambda draft: save(str(draft)), kept)

    def write_adapters(state: dict[str, Any]) -> None:
        with whole_prompts(inner, state):
            write(state, ["README.md"])  # PEFT adds to the model card that it finds

    with gathered("save_pretrained", f"save the model in {directory}", inner) as team:
        if hasattr(inner, "peft_config"):
            team.first(partial(write_adapters, adapter_state(inner, given)))
            return
        with writing_with(write_weights):
            on_first_rank(team, named_state(inner, given), write)


def save_state_dict(model: nn.Module, directory: str | os.PathLike[str]) -> None:
    """Write a module that is not transformers' own as `Trainer` does: its weights, in one file."""
    refuse_a_mirror(model)

    def write(state: dict[str, Any]) -> None:
        save = partial(write_weights, state, metadata={"format": "pt"})
        replace_model(Path(directory), lambda draft: save(str(draft / WEIGHTS_FILE)))

    with gathered("save_pretrained", f"save the model in {directory}", model) as team:
        on_first_rank(team, named_state(model), write)


def save_pretrained_method(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' own would wait for ever for ranks that do not call it."""
    refuse_a_mirror(model)
    stock = type(model).save_pretrained
    kwargs |= dict(zip(list(inspect.signature(stock).parameters)[2:], args, strict=False))
    state = kwargs.get("state_dict")
    if state is not None and not any(isinstance(v, DTensor) for v in state.values()):
        return stock(model, save_directory, **kwargs | {"state_dict": as_peft_stores(model, state)})
    return save_pretrained(model, save_directory, **kwargs)
