"""Models from transformers.

Any model works whose experts use transformers' experts registry. That gives them one call,
`experts(hidden, top_k_index, top_k_weights)`, and attributes that describe their weights. Routers
stay in place, since the auxiliary losses are recorded by their class.
"""

import os
import warnings
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap import experts
from overlap._torch_private import uncompiled_name
from overlap.config import ExpertsConfig
from overlap.errors import ConfigError, require_types
from overlap.integrations.checkpoint.pretrained import replace_model
from overlap.integrations.checkpoint.team import gathered
from overlap.integrations.ddp import unwrap
from overlap.runtime import Runtime
from overlap.runtime.run import run_experts
from overlap.runtime.sharding import (
    Sharded,
    count_experts,
    expert_modules,
    expert_parameter_ids,
    local,
    shard,
)

_REGISTRY_ATTRIBUTES = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")


def require_transformers() -> Any:
    """Import transformers, or say how to install it."""
    try:
        import transformers
    except ImportError as error:
        raise ConfigError('this needs transformers: pip install "moe-overlap[hf]"') from error
    return transformers


def _registry_experts(model: nn.Module) -> list[Any]:
    found = [m for m in model.modules() if all(hasattr(m, name) for name in _REGISTRY_ATTRIBUTES)]
    if not found:
        raise ConfigError(
            f"{type(model).__name__} has nothing to convert: none of its modules uses "
            "transformers' experts registry"
        )
    return found


def _names(module: Any) -> list[str]:
    """The module's parameters, in the order of `Weights.tensors`."""
    matrices = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return matrices + [f"{name}_bias" for name in matrices if module.has_bias]


def _activation(module: Any) -> experts.Activation:
    from transformers.activations import ACT2FN
    from transformers.integrations.moe import use_experts_implementation

    if not module.has_gate:
        return module.act_fn
    default = use_experts_implementation(type("Plain", (nn.Module,), {}))._apply_gate
    silu = isinstance(getattr(module, "act_fn", None), nn.SiLU | type(ACT2FN["silu"]))
    plain = type(module)._apply_gate is default and "_apply_gate" not in vars(module)
    return experts.Gated("silu") if plain and silu else module._apply_gate


@torch.compiler.disable
def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    tensors = [getattr(module, name) for name in _names(module)]
    first, down, *biases = (
        local(t).mT if module.is_transposed and t.dim() == 3 else t for t in tensors
    )
    first_bias, down_bias = biases or (None, None)
    weights = experts.Weights(first, down, first_bias, down_bias, Sharded.on(module).activation)
    y = run_experts(module, hidden_states, top_k_index, top_k_weights, weights)
    return y.to(hidden_states.dtype)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank whose sequences have ended must go on serving its experts to the others."""
    return type(model).generate(model, *args, **{"synced_gpus": True, **kwargs})


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' own would wait for ever for ranks that do not call it."""
    if args or kwargs.get("state_dict") is not None:
        return type(model).save_pretrained(model, save_directory, *args, **kwargs)
    kwargs.pop("state_dict", None)
    return save_pretrained(model, save_directory, **kwargs)


def _refuse_unsupported(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(getattr(module, "config", None), "quantization_config", None) is not None:
            raise ConfigError("quantised weights are not supported: load the model in bf16")
        places = set(map(str, (vars(module).get("hf_device_map") or {}).values()))
        if len(places) > 1 or "disk" in places or "_hf_hook" in vars(module):
            raise ConfigError(
                "a model that device_map has spread or offloaded is not supported: use "
                "overlap.from_pretrained, which loads each rank's part"
            )


def _convert(model: nn.Module, runtime: Runtime, expert_dtype: str | torch.dtype) -> None:
    precision = ExpertsConfig.parse({"expert_dtype": expert_dtype}).expert_dtype
    _refuse_unsupported(model)
    found = _registry_experts(model)
    for module in found:  # all of them first, so that a refusal leaves the model as it was
        if Sharded.of(module):
            raise ConfigError(f"{type(model).__name__} is parallelized already")
        own = {name for name, _ in module.named_parameters()}
        if own != set(_names(module)):
            raise ConfigError(
                f"{type(module).__name__} has the parameters {sorted(own)}, where "
                f"{_names(module)} are expected"
            )
        runtime.engine.local_experts(count_experts(module))
    for module in found:
        shard(module, runtime.engine, precision).activation = _activation(module)
        # On the instance, not in the config: models share configs, and transformers switches the
        # implementation that a config names while it generates.
        vars(module)["forward"] = MethodType(_forward, module)
    for module in model.modules():
        if runtime.ep_size > 1 and isinstance(module, require_transformers().GenerationMixin):
            vars(module)["generate"] = MethodType(_generate, module)
    if runtime.mesh is not None and isinstance(model, require_transformers().PreTrainedModel):
        vars(model)["save_pretrained"] = MethodType(_save_pretrained, model)


def parallelize(
    model: nn.Module, runtime: Runtime, *, expert_dtype: str | torch.dtype = "bf16"
) -> nn.Module:
    """Spread a transformers MoE model's experts over the ranks, and move it to their device.

    It works in place. Every rank must pass the same weights. State-dict keys stay as they are.
    `expert_dtype` is as for `MoE`.
    """
    require_types(model=(model, nn.Module), runtime=(runtime, Runtime))
    _convert(model, runtime, expert_dtype)
    if not any(parameter.is_meta for parameter in model.parameters()):
        model.to(runtime.device)
    return model


def from_pretrained(
    name: str | os.PathLike[str],
    runtime: Runtime,
    *,
    expert_dtype: str | torch.dtype = "bf16",
    **options: Any,
) -> nn.Module:
    """Load a transformers MoE model, with each rank reading only its own experts.

    `expert_dtype` is as for `MoE`. Other keywords go to transformers' `from_pretrained`.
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

    def read_all() -> nn.Module:
        model = kind.from_pretrained(name, **options)
        return parallelize(model, runtime, expert_dtype=expert_dtype)

    # With that option, experts that cannot be read in parts would be drawn anew, in silence.
    if runtime.ep_size == 1 or options.get("ignore_mismatched_sizes"):
        return read_all()

    def convert_before_loading(_: type, model: nn.Module, *__: Any) -> nn.Module:
        _convert(model, runtime, expert_dtype)
        return model

    # transformers calls this method while the model is still on the meta device, and then reads
    # only the local part of each parameter that is a DTensor.
    members = {
        "__module__": kind.__module__,
        "maybe_distribute_model": classmethod(convert_before_loading),
    }
    try:
        model = type(kind.__name__, (kind,), members).from_pretrained(name, **options)  # type: ignore[attr-defined]
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        warnings.warn(
            f"transformers cannot read {kind.__name__}'s experts in parts, so each rank reads all",
            stacklevel=2,
        )
        return read_all()
    model.__class__ = kind
    if not Sharded.of(_registry_experts(model)[0]):
        _convert(model, runtime, expert_dtype)
    return model.to(runtime.device)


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
        state = _whole_state(inner, writes=team.rank == 0)

        def write(folder: Path) -> None:
            inner.save_pretrained(str(folder), state_dict=state, **options)

        team.first(lambda: replace_model(Path(directory), write))


def _whole_state(inner: Any, *, writes: bool) -> dict[str, Tensor | None]:
    state, copies = inner.state_dict(keep_vars=True), {}
    if hasattr(inner, "peft_config"):
        ours = expert_parameter_ids(inner)
        state = {
            name: value
            for name, value in state.items()
            if id(value) not in ours or "modules_to_save" in name
        }
    for value in state.values():
        if id(value) not in copies:  # tied weights must stay one tensor
            whole = value.detach()
            whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
            copies[id(value)] = whole.cpu() if writes else None
    return {uncompiled_name(name): copies[id(value)] for name, value in state.items()}
