"""Megatron-Core's `MoELayer`, with our dispatch, experts and combine.

The layer keeps its own `forward`, and with it its router, losses, shared experts and recomputation.
Two of its parts are replaced: the experts, which do all three steps, and the token dispatcher,
which is left with passing them the picks.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from overlap.errors import ConfigError, InputError
from overlap.integrations.megatron.dispatcher import Dispatcher
from overlap.integrations.megatron.experts import StackedExperts, activation_of, parameters_of
from overlap.runtime import Runtime
from overlap.runtime.by_group import runtime_for

#: The fields of `TransformerConfig` that must have one of these values, in releases that have them.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "gated_linear_unit": (True,),
    "glu_linear_offset": (0,),
    "activation_func_clamp_value": (None,),
    "activation_func_tanh_clamp_scale": (None,),
    "moe_mlp_glu_interleave_size": (None,),
    "moe_apply_probs_on_input": (False,),
    "fp8": (None,),
    "fp4": (None,),
    "expert_tensor_parallel_size": (1,),
    "expert_gtp_weight_remat_size": (1,),
    "moe_token_dispatcher_type": ("alltoall", "allgather"),
    "moe_pad_expert_input_to_capacity": (False,),
    "moe_shared_expert_overlap": (False,),
    "moe_megakernel_backend": (None,),
    "moe_shortcut_connection": (False,),
    "moe_training_matches_inference": (False,),
    "overlap_moe_expert_parallel_comm": (False,),
    "overlap_dispatch_backward_with_experts_wgrad": (False,),
    "delay_wgrad_compute": (False,),
    "cuda_graph_impl": ("none",),
    "transformer_impl": ("transformer_engine", "local"),
}


def _check(layer: Any) -> None:
    if isinstance(layer.experts, StackedExperts):
        raise ConfigError("this model is adapted already")
    for name, allowed in _REQUIRED.items():
        if (value := getattr(layer.config, name, allowed[0])) not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise ConfigError(f"{name} is {value!r}, but adapt_megatron needs {choices}")
    activation_of(layer.config)
    parameters_of(layer.experts)


def adapt_megatron(model: nn.Module | Sequence[nn.Module], **settings: Any) -> Runtime:
    """Give each `MoELayer` of a Megatron-Core model our overlapped experts, in place.

    Every rank calls it, before the model gets its DDP wrapper and its optimizer. See
    docs/megatron.md.

    Args:
        model: A layer, a model, or a list of a pipeline's chunks.
        **settings: As for `Runtime`. Calls with the same ones share the runtime that is returned.
    """
    try:
        from megatron.core import parallel_state
        from megatron.core.transformer.moe.moe_layer import MoELayer
    except ImportError as error:
        raise ConfigError(f"this needs megatron-core, which does not import: {error}") from error
    chunks: Any = model if isinstance(model, list | tuple) else [model]
    if not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise InputError(f"model must be a module or a list of them, not {type(model).__name__}")
    layers = [module for module in nn.ModuleList(chunks).modules() if isinstance(module, MoELayer)]
    for layer in layers:  # all of them first, so that a refusal leaves the model as it was
        _check(layer)
    groups = {layer.ep_group for layer in layers}
    if not groups:
        piped = parallel_state.is_initialized() and (
            parallel_state.get_pipeline_model_parallel_world_size() > 1
        )
        if not piped:
            raise ConfigError(f"{type(model).__name__} has no MoELayer to adapt")
        groups = {parallel_state.get_expert_model_parallel_group()}  # a stage of dense layers
    if len(groups) > 1:
        raise ConfigError("the model's layers must all have the same expert-parallel group")
    runtime = runtime_for(groups.pop(), settings)
    for layer in layers:
        layer.experts = StackedExperts(layer.experts, layer.config, runtime)
        layer.token_dispatcher = Dispatcher(layer.config.moe_router_topk)
    return runtime
