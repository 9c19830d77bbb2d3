"""Reading what `save_pretrained` wrote into a model that is already spread over the ranks."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from overlap.errors import CheckpointError
from overlap.integrations.checkpoint.team import gathered
from overlap.integrations.hf import boxes
from overlap.integrations.hf.adapters import prompt_modules
from overlap.integrations.hf.deferred import Deferred
from overlap.integrations.hf.loading import stored_state
from overlap.integrations.hf.weight_files import WEIGHTS_FILE, open_weights
from overlap.integrations.whole_state import taking_own_parts
from overlap.integrations.wrapped import named_state, reshard
from overlap.runtime.sharding import local


def reload(model: Any, directory: str | os.PathLike[str]) -> None:
    """Overwrite the weights, or a PEFT model's adapters, in place. Every rank calls it."""
    reshard(model)
    with gathered("a load", f"load the weights in {directory}", model) as team:
        if hasattr(model, "peft_config"):
            team.each(lambda: _reload_adapters(model, Path(directory)))
        else:
            sources = team.each(lambda: _sources(model, Path(directory)))
            team.each(lambda: _overwrite(sources))


def _sources(model: nn.Module, folder: Path) -> dict[Tensor, Deferred]:
    """Each of the model's tensors, with its values in the files. Nothing is changed yet."""
    if hasattr(model, "save_pretrained"):
        kind = next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
        stored = stored_state(kind, folder)
    else:
        stored = open_weights(str(folder / WEIGHTS_FILE), weights_only=True)
    state = named_state(model)
    sources = {tensor: stored[name] for name, tensor in state.items() if name in stored}
    for name, tensor in state.items():
        if tensor not in sources:  # the files have one of two tied weights
            raise CheckpointError(f"the files have no {name}")
        if sources[tensor].shape != tensor.shape:
            raise CheckpointError(
                f"{name} is {list(sources[tensor].shape)} in the files, and "
                f"{list(tensor.shape)} in the model"
            )
    return sources


@torch.no_grad()
def _overwrite(sources: dict[Tensor, Deferred]) -> None:
    for tensor, source in sources.items():
        source.fill_in(local(tensor), boxes.held(tensor))
        torch.autograd.graph.increment_version(tensor)  # FP8 experts are then quantised again


def _reload_adapters(model: Any, folder: Path) -> None:
    import peft

    for name in model.peft_config:
        own = folder if name == "default" else folder / name
        if not (own / "adapter_config.json").is_file():  # else PEFT would ask the hub
            raise FileNotFoundError(f"it has no adapter named {name}")
        with taking_own_parts(model, *prompt_modules(model)):
            weights = peft.load_peft_weights(str(own), device="cpu")
            missing, unexpected = peft.set_peft_model_state_dict(model, weights, name)
        unread = [key for key in missing if f".{name}." in f"{key}."]
        if unfit := [key for key in (*unread, *unexpected) if ".lora_" in key]:
            raise CheckpointError(
                f"the adapters do not fit the model: only one of them has {unfit[0]}"
            )
