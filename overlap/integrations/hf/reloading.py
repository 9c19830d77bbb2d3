"""Reading what `save_pretrained` wrote into a model that is already spread over the ranks."""

import os
from pathlib import Path
from typing import Any

from torch.distributed.fsdp import FSDPModule

from overlap.integrations.checkpoint.team import gathered
from overlap.integrations.fsdp import fully_shard
from overlap.integrations.hf.convert import runtime_of
from overlap.integrations.hf.loading import from_pretrained
from overlap.integrations.whole_state import taking_own_parts
from overlap.integrations.wrapped import reshard


def reload(model: Any, directory: str | os.PathLike[str]) -> None:
    """Overwrite the weights, or a PEFT model's adapters. Every rank calls it."""
    reshard(model)
    if hasattr(model, "peft_config"):
        with gathered("a load", f"load the adapters in {directory}", model) as team:
            team.each(lambda: _reload_adapters(model, Path(directory)))
        return
    fresh = from_pretrained(directory, runtime_of(model))
    if isinstance(model, FSDPModule):
        fully_shard(fresh, runtime_of(model))
    model.load_state_dict(fresh.state_dict())


def _reload_adapters(model: Any, folder: Path) -> None:
    import peft

    for name in model.peft_config:
        own = folder if name == "default" else folder / name
        if not (own / "adapter_config.json").is_file():  # else PEFT would ask the hub
            raise FileNotFoundError(f"it has no adapter named {name}")
        with taking_own_parts(model):
            weights = peft.load_peft_weights(str(own), device="cpu")
            peft.set_peft_model_state_dict(model, weights, name)
