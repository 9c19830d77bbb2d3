"""`generate` on several ranks. One whose sequences have ended must go on serving its experts.

transformers' `synced_gpus` does that with more forward passes of the whole model, one for each of
the others' tokens. Where that cannot work, the ranks `join` instead, at a reduction for each layer.
"""

from typing import Any

from overlap.integrations.joining import join
from overlap.runtime.engine import Engine
from overlap.runtime.sharding import engine_of


def _needs_join(model: Any, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The same on every rank."""
    from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS

    configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config)

    def option(name: str) -> Any:
        values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    # With these a rank makes other forward passes than one for each token.
    more = any(option(name) is not None for name in ("assistant_model", "prefill_chunk_size"))
    more |= option("guidance_scale") not in (None, 1)
    static = option("cache_implementation") in ALL_STATIC_CACHE_IMPLEMENTATIONS
    static |= getattr(option("past_key_values"), "is_compileable", False)
    mine = (more, static, option("max_new_tokens"))
    mores, statics, lengths = zip(*engine.stage.gather(mine, "generate"), strict=True)
    # A static cache has no room for passes beyond its rank's own limit.
    return any(mores) or (any(statics) and (None in lengths or len(set(lengths)) > 1))


def generate_method(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A `synced_gpus` that the caller gives is left as it is."""
    stock, engine = type(model).generate, engine_of(model)
    assert engine is not None
    if engine.joining is not None:
        kwargs["synced_gpus"] = False
    elif engine.ep_size > 1 and kwargs.get("synced_gpus") is None:
        kwargs["synced_gpus"] = not _needs_join(model, engine, args, kwargs)
        if not kwargs["synced_gpus"]:
            assistant = kwargs.get("assistant_model")
            also = [assistant] if assistant is not None and engine_of(assistant) is engine else []
            with join(model, *also):
                return stock(model, *args, **kwargs)
    return stock(model, *args, **kwargs)
