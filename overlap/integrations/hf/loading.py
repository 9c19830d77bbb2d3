"""Reading a transformers model, each rank its own part."""

import os
import warnings
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from overlap.errors import ConfigError, require_types
from overlap.integrations.hf.convert import convert, registry_experts, require_transformers
from overlap.runtime import Runtime

_WITH_REPORT = {"output_loading_info": True}
#: In the errors that transformers raises for a weight of the wrong shape.
_MISFITS = ("ignore_mismatched_sizes", "automatic conversion")


def from_pretrained(
    name: str | os.PathLike[str],
    runtime: Runtime,
    *,
    expert_dtype: str | torch.dtype = "bf16",
    **options: Any,
) -> Any:
    """Load a transformers MoE model, with each rank reading only its own experts.

    `expert_dtype` is as for `MoE`. Other keywords go to transformers' `from_pretrained`, and the
    result is as there: the model, or with `output_loading_info=True` the model and the report.
    """
    require_types(runtime=(runtime, Runtime))
    for refused in ("device_map", "quantization_config", "tp_plan", "distributed_config"):
        if options.get(refused) is not None:
            raise ConfigError(f"{refused} is not supported: the runtime places the weights")
    transformers = require_transformers()
    hub = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
    config = options.get("config") or transformers.AutoConfig.from_pretrained(
        name, **{key: options[key] for key in hub if key in options}
    )
    if getattr(config, "quantization_config", None) is not None:
        raise ConfigError(f"{name} has quantised weights, which are not supported")
    kind = getattr(transformers, (config.architectures or [""])[0] or "?", None)
    kind = kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise ConfigError(f"transformers has no class for {name}: load it, then call parallelize")

    wants_report, options = options.get("output_loading_info"), options | _WITH_REPORT
    loaded = None
    # With that option, experts that cannot be read in parts would be drawn anew, in silence.
    if runtime.ep_size > 1 and not options.get("ignore_mismatched_sizes"):
        loaded = _read_own_experts(kind, name, runtime, expert_dtype, options)
    if loaded is None:
        loaded = kind.from_pretrained(name, **options)
        convert(loaded[0], runtime, expert_dtype)
    loaded[0].to(runtime.device)
    return loaded if wants_report else loaded[0]


def _read_own_experts(
    kind: Any,
    name: str | os.PathLike[str],
    runtime: Runtime,
    expert_dtype: str | torch.dtype,
    options: dict[str, Any],
) -> tuple[nn.Module, Any] | None:
    """The model and its report; or None on every rank, with a warning, if that fails on one.

    transformers builds a model on the meta device, and then reads only the local part of each
    parameter that is a DTensor. So the model is converted as soon as it is built.
    """

    def build(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        model.__class__ = kind
        kind.__init__(model, *args, **kwargs)
        with torch.device("cpu"):
            convert(model, runtime, expert_dtype)

    converting: Any = type(
        kind.__name__, (kind,), {"__module__": kind.__module__, "__init__": build}
    )
    try:
        loaded = converting.from_pretrained(name, **options)
        weights = [p for module in registry_experts(loaded[0]) for p in module.parameters()]
        in_parts = all(isinstance(weight, DTensor) for weight in weights)
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _MISFITS):
            raise
        in_parts = False
    # Files that lack one expert give some ranks the wrong ones, and only the last rank too few.
    if all(runtime.engine.stage.gather(in_parts, "load its experts")):
        return loaded
    warnings.warn(
        f"transformers cannot read {kind.__name__}'s experts in parts, so each rank reads all",
        stacklevel=3,
    )
    return None
