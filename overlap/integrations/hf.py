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
from torch.distributed.tensor import DTensor, distribute_tensor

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
_WITH_REPORT = {"output_loading_info": True}
#: In the errors that transformers raises for a weight of the wrong shape.
_MISFITS = ("ignore_mismatched_sizes", "automatic conversion")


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


@torch.no_grad()
def _init_weights(model: Any, module: nn.Module) -> None:
    """Draw a layer's experts whole, and keep this rank's. On CPUs all shards would draw alike.

    transformers calls this for each module, and leaves alone what it has marked as loaded.
    """
    shards = [
        (owner, name, parameter)
        for owner in filter(Sharded.of, (module, *module.children()))
        for name, parameter in owner.named_parameters(recurse=False)
        if isinstance(parameter, DTensor)
        and parameter.is_cpu
        and not getattr(parameter, "_is_hf_initialized", False)
    ]
    for owner, name, parameter in shards:
        undrawn = torch.full(parameter.shape, torch.nan, dtype=parameter.dtype, device="cpu")
        setattr(owner, name, nn.Parameter(undrawn))
    try:
        type(model)._init_weights(model, module)
        for owner, name, parameter in shards:
            if not (whole := getattr(owner, name)).isnan().all():
                mesh, placements = parameter.device_mesh, parameter.placements
                parameter.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))
    finally:
        for owner, name, parameter in shards:
            setattr(owner, name, parameter)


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
        if getattr(module, "has_post_expert_norm", False):
            raise ConfigError(
                f"{type(module).__name__} normalises each expert's output (has_post_expert_norm), "
                "which is not supported"
            )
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
    transformers = require_transformers()
    for module in model.modules():
        if runtime.ep_size > 1 and isinstance(module, transformers.GenerationMixin):
            vars(module)["generate"] = MethodType(_generate, module)
        if isinstance(module, transformers.PreTrainedModel):
            vars(module)["_init_weights"] = MethodType(_init_weights, module)
    if runtime.mesh is not None and isinstance(model, transformers.PreTrainedModel):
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
        _convert(loaded[0], runtime, expert_dtype)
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
            _convert(model, runtime, expert_dtype)

    converting: Any = type(
        kind.__name__, (kind,), {"__module__": kind.__module__, "__init__": build}
    )
    try:
        loaded = converting.from_pretrained(name, **options)
        weights = [p for module in _registry_experts(loaded[0]) for p in module.parameters()]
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
