"""Converting a transformers model, so that its experts are spread over the ranks.

Routers stay in place, since the auxiliary losses are recorded by their class.
"""

import os
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from overlap import experts
from overlap.config import ExpertsConfig
from overlap.errors import ConfigError, require_types
from overlap.integrations.frameworks import adapt_frameworks
from overlap.integrations.hf.families import Family, experts_in, family_of
from overlap.integrations.hf.generation import generate_method
from overlap.integrations.hf.peft_hook import load_adapter_method, watch_for_adapters
from overlap.integrations.hf.saving import save_pretrained_method
from overlap.integrations.whole_state import take_own_weights
from overlap.integrations.wrapped import is_mirrored
from overlap.runtime import Runtime
from overlap.runtime.address import Address
from overlap.runtime.compiled import ADDRESS, call_experts
from overlap.runtime.sharding import (
    Sharded,
    count_experts,
    expert_modules,
    local,
    shard,
)

_RUNTIME, _FAMILY = "_overlap_runtime", "_overlap_family"


def require_transformers() -> Any:
    """Import transformers, or say how to install it."""
    try:
        import transformers
    except ImportError as error:
        raise ConfigError('this needs transformers: pip install "moe-overlap[hf]"') from error
    return transformers


def runtime_of(model: object) -> Runtime:
    """The one that the model was converted with."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if _RUNTIME in vars(module):
            return vars(module)[_RUNTIME]
    raise ConfigError(
        f"the model must come from overlap.from_pretrained or overlap.parallelize; this "
        f"{type(model).__name__} does not"
    )


def converted_as(module: nn.Module) -> Family | None:
    """That of a module of experts that has been converted."""
    return vars(module).get(_FAMILY)


def weights_of(module: nn.Module, part: Callable[[Tensor], Tensor] = local) -> experts.Weights:
    """A converted module's. Matrices that have to be transposed are first cut to their `part`."""
    family: Family = getattr(module, _FAMILY)
    first, down, *biases = [getattr(module, name) for name in family.names]
    if family.transposed:
        first, down = part(first).mT, part(down).mT
    first_bias, down_bias = biases or (None, None)
    return experts.Weights(first, down, first_bias, down_bias, Sharded.on(module).activation)


def _forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: dict[str, experts.Adapter] | None = None,
) -> Tensor:
    """`adapters` are LoRA's, by the name of the matrices that each adapts."""
    weights = weights_of(module)
    if adapters:
        names = getattr(module, _FAMILY).names[:2]
        lora = tuple(factor for name in names for factor in adapters.get(name, (None, None)))
        weights = weights._replace(lora=lora)
    y = call_experts(module, hidden_states, top_k_index, top_k_weights, weights)
    return y if y.dtype is hidden_states.dtype else y.to(hidden_states.dtype)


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


def _refuse_unsupported(model: Any, runtime: Runtime) -> None:
    for module in model.modules():
        if getattr(getattr(module, "config", None), "quantization_config", None) is not None:
            raise ConfigError("quantised weights are not supported: load the model in bf16")
        if runtime.ep_size > 1 and family_of(getattr(module, "base_layer", None)):
            raise ConfigError("to adapt the experts, call parallelize before get_peft_model")
        places = set(map(str, (vars(module).get("hf_device_map") or {}).values()))
        if len(places) > 1 or "disk" in places or "_hf_hook" in vars(module):
            raise ConfigError(
                "a model that device_map has spread or offloaded is not supported: use "
                "overlap.from_pretrained, which loads each rank's part"
            )


def convert(model: nn.Module, runtime: Runtime, expert_dtype: str | torch.dtype) -> None:
    """`parallelize`, without moving the dense layers."""
    precision = ExpertsConfig.parse({"expert_dtype": expert_dtype}).expert_dtype
    _refuse_unsupported(model, runtime)
    found, activations = experts_in(model), {}
    # All of them first, so that a refusal leaves the model as it was.
    for module, family in found.items():
        if Sharded.of(module):
            raise ConfigError(f"{type(model).__name__} is parallelized already")
        if getattr(module, "has_post_expert_norm", False):
            raise ConfigError(
                f"{type(module).__name__} normalises each expert's output (has_post_expert_norm), "
                "which is not supported"
            )
        own = {name for name, _ in module.named_parameters()}
        if own != set(family.names):
            raise ConfigError(
                f"{type(module).__name__} has the parameters {sorted(own)}, where "
                f"{family.names} are expected"
            )
        runtime.engine.local_experts(count_experts(module))
        activations[module] = family.activation(module)
    for module, family in found.items():
        shard(module, runtime.engine, precision).activation = activations[module]
        # On the instance, not in the config: models share configs, and transformers switches the
        # implementation that a config names while it generates.
        vars(module)["forward"] = MethodType(_forward, module)
        vars(module)[_RUNTIME], vars(module)[ADDRESS] = runtime, Address(module)
        vars(module)[_FAMILY] = family
        module.register_load_state_dict_pre_hook(take_own_weights)
    for parent in model.modules():
        for child in parent.children():
            if child in found and (forward := found[child].parent_forward):
                vars(parent)["forward"] = MethodType(forward, parent)
    watch_for_adapters()
    adapt_frameworks()
    transformers = require_transformers()
    for module in model.modules():
        generates = isinstance(module, transformers.GenerationMixin) and expert_modules(module)
        if generates and runtime.world_size > 1:
            vars(module)["generate"] = MethodType(generate_method, module)
        if isinstance(module, transformers.PreTrainedModel):
            vars(module)["_init_weights"] = MethodType(_init_weights, module)
            if expert_modules(module) and (runtime.mesh is not None or is_mirrored(module)):
                vars(module)["save_pretrained"] = MethodType(save_pretrained_method, module)
    if runtime.mesh is not None and isinstance(model, transformers.PreTrainedModel):
        vars(model)["load_adapter"] = MethodType(load_adapter_method, model)


def _refuse_unloaded(model: nn.Module, runtime: Runtime) -> None:
    """accelerate can have transformers load the weights on each node's first rank alone."""
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() not in ("true", "1"):
        return
    weight = next(iter(experts_in(model))).down_proj
    sample = None if weight.is_meta else str(weight[0, 0].tolist())
    if len(set(runtime.engine.stage.gather(sample, "compare the model's weights"))) > 1:
        raise ConfigError(
            "the ranks have different weights: with fsdp_cpu_ram_efficient_loading only each "
            "node's first rank has read them. Load the model with overlap.from_pretrained"
        )


def parallelize(
    model: nn.Module, runtime: Runtime, *, expert_dtype: str | torch.dtype = "bf16"
) -> nn.Module:
    """Spread a transformers MoE model's experts over the ranks, and move it to their device.

    It works in place. Every rank must pass the same weights. State-dict keys stay as they are.
    `expert_dtype` is as for `MoE`.
    """
    require_types(model=(model, nn.Module), runtime=(runtime, Runtime))
    if not expert_modules(model):  # else `convert` names the mistake
        _refuse_unloaded(model, runtime)
    convert(model, runtime, expert_dtype)
    if not any(parameter.is_meta for parameter in model.parameters()):
        model.to(runtime.device)
    return model
