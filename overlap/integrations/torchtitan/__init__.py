"""torchtitan's routed experts, with our dispatch, experts and combine."""

from typing import Any, TypeVar

from overlap.errors import ConfigError, InputError
from overlap.runtime.by_group import checked_settings

T = TypeVar("T")


def adapt_torchtitan(config: T, **settings: Any) -> T:
    """A copy of a torchtitan trainer's config whose routed experts are ours.

    Call it last in a recipe. See docs/torchtitan.md.

    Args:
        **settings: As for `Runtime`.
    """
    captures = checked_settings(settings).capacity_factor is not None
    try:
        from torchtitan.config.transform import apply_transforms

        from overlap.integrations.torchtitan.experts import Transform
    except ImportError as error:
        raise ConfigError(f"this needs torchtitan 0.4, which does not import: {error}") from error
    if not hasattr(getattr(config, "model", None), "traverse"):
        raise InputError(f"config must be a Trainer.Config, not {type(config).__qualname__}")
    adapted = apply_transforms(config, [Transform(settings)])
    if not captures and hasattr(adapted, "training"):
        adapted.training.disable_cuda_graphs = True
        adapted.__post_init__()
    return adapted
