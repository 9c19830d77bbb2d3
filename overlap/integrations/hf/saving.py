"""Writing a model that is spread over the ranks, as stock transformers opens it."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap._torch_private import uncompiled_name
from overlap.errors import ConfigError, require_types
from overlap.integrations.checkpoint.pretrained import replace_model
from overlap.integrations.checkpoint.team import gathered
from overlap.integrations.ddp import unwrap
from overlap.integrations.hf.adapters import adapter_state
from overlap.runtime.sharding import (
    Sharded,
    expert_modules,
)


def save_pretrained(model: nn.Module, directory: str | os.PathLike[str], **options: Any) -> None:
    """Write a folder that stock transformers opens; for a PEFT model, its adapters.

    Every rank calls it. The weights are gathered one at a time, into rank 0's host memory.
    Keywords go to the model's own `save_pretrained`.
    """
    require_types(model=(model, nn.Module))
    inner: Any = unwrap(model)
    if not hasattr(inner, "save_pretrained"):
        raise ConfigError(f"{type(inner).__name__} is no transformers model: use save_checkpoint")
    if any((Sharded.on(m).engine.config.mirror or 1) > 1 for m in expert_modules(inner)):
        raise ConfigError("a mirror holds only one rank's experts, so it cannot save the model")
    with gathered("save_pretrained", f"save the model in {directory}", inner) as team:
        adapted = hasattr(inner, "peft_config")
        state = adapter_state(inner) if adapted else _whole_state(inner, writes=team.rank == 0)

        def write(folder: Path) -> None:
            inner.save_pretrained(str(folder), state_dict=state, **options)

        team.first(lambda: replace_model(Path(directory), write))


def _whole_state(inner: Any, *, writes: bool) -> dict[str, Tensor | None]:
    state, copies = inner.state_dict(keep_vars=True), {}
    for value in state.values():
        if id(value) not in copies:  # tied weights must stay one tensor
            whole = value.detach()
            whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
            copies[id(value)] = whole.cpu() if writes else None
    return {uncompiled_name(name): copies[id(value)] for name, value in state.items()}


def save_pretrained_method(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' own would wait for ever for ranks that do not call it."""
    if args or kwargs.get("state_dict") is not None:
        return type(model).save_pretrained(model, save_directory, *args, **kwargs)
    kwargs.pop("state_dict", None)
    return save_pretrained(model, save_directory, **kwargs)
