"""The private names of transformers that loading and saving need, each with its reason."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from overlap.patching import changed


class LoadingSteps(Protocol):
    """What `with_steps` lets us do inside `from_pretrained`, in this order."""

    def configure(self, config: Any) -> None:
        """Change a config that was read from the files."""

    def open(
        self, state: dict[str, Tensor] | None, paths: list[str], weights_only: bool
    ) -> dict[str, Any]:
        """The state dict to load, in place of the given one or the files."""

    def assigned(self, model: nn.Module) -> None:
        """The model has that state dict's tensors. Those that it lacks are not yet drawn."""

    def finished(self, model: nn.Module) -> None:
        """They are drawn, and tied weights are tied."""


def with_steps(kind: Any, steps: LoadingSteps) -> Any:
    """A class whose `from_pretrained` builds a `kind`, and calls the steps.

    transformers has no public hook between finding a model's files and reading them.
    """

    class Config:
        @staticmethod
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            config, unused = kind.config_class.from_pretrained(*args, **kwargs)
            steps.configure(config)
            return config, unused

    def load(model: Any, state: Any, paths: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
        state = steps.open(state, paths or [], settings.weights_only)
        result = kind._load_pretrained_model(model, state, paths, settings, *args, **kwargs)
        steps.assigned(model)
        return result

    def finalize(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = kind._finalize_model_loading(model, *args, **kwargs)
        steps.finished(model)
        return result

    members = {
        "__module__": kind.__module__,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "config_class": Config,
        "_load_pretrained_model": staticmethod(load),
        "_finalize_model_loading": staticmethod(finalize),
    }
    return type(kind.__name__, (kind,), members)


def mark_loaded(tensor: Tensor) -> None:
    """transformers draws every weight that lacks this mark."""
    vars(tensor)["_is_hf_initialized"] = True


def writing_with(writer: Callable[..., None]) -> AbstractContextManager[None]:
    """Have `save_pretrained` write each file with `writer`, in place of safetensors' `save_file`.

    All else stays transformers' own: the weights' names, the shards, their index and the upload.
    """
    from transformers import modeling_utils

    return changed([(modeling_utils, "safe_save_file", writer)])
