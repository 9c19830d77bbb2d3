"""Data parallelism through PyTorch's FSDP2."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard

from overlap.errors import ConfigError
from overlap.integrations.ddp import check_wrappable, refuse_adapters_on_experts
from overlap.integrations.late_parameters import refuse_late_parameters
from overlap.integrations.layout import Layout
from overlap.integrations.wrapped import gather_outside_inference_mode
from overlap.integrations.zero_bubble import guard_stage
from overlap.runtime import Runtime
from overlap.runtime.sharding import Sharded, expert_modules, local


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of each outermost list of modules that has experts in it."""
    if Sharded.of(module) or not expert_modules(module):
        return
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        for child in module.children():
            yield from _blocks(child)
        return
    for member in module:
        if isinstance(member, nn.ModuleList):
            yield from _blocks(member)
        elif next(member.parameters(), None) is not None:
            yield member


def _owners(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """`module` and all below it, short of the blocks and of what FSDP2 has taken already."""
    yield module
    for child in module.children():
        if child not in blocks and not isinstance(child, fsdp.FSDPModule):
            yield from _owners(child, blocks)


def _units(model: nn.Module) -> list[nn.Module]:
    """The blocks, and then the model. A parameter must lie in one unit, so a block that shares
    one with another part of the model stays in the model's unit.
    """
    blocks = list(dict.fromkeys(_blocks(model)))
    held = {
        unit: {p for owner in _owners(unit, set(blocks)) for p in owner.parameters(recurse=False)}
        for unit in (*blocks, model)
    }
    users = Counter(parameter for parameters in held.values() for parameter in parameters)
    return [*(block for block in blocks if all(users[p] == 1 for p in held[block])), model]


def _for_experts(options: dict[str, Any], ranks: int) -> dict[str, Any]:
    """A number for `reshard_after_forward` counts dense ranks. Experts reshard fully or not."""
    size = options.get("reshard_after_forward")
    if not isinstance(size, int) or isinstance(size, bool):
        return options
    if size < 1 or ranks % size:
        raise ConfigError(f"reshard_after_forward is {size}, which does not divide {ranks} rank(s)")
    return {**options, "reshard_after_forward": size > 1}


def _cast_tokens(dtype: torch.dtype, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*(x.to(dtype) for x in arguments[:1]), *arguments[1:])


@torch.compiler.disable
def _before_the_experts(experts: Any, _: object) -> None:
    """On a mesh of one rank, FSDP2's own gathering fails in inference mode."""
    if torch.is_inference_mode_enabled():
        gather_outside_inference_mode(experts)


def _refuse_copy(_: object) -> None:
    raise ConfigError(
        "a model under FSDP2 cannot be copied. Make the copy, or the AveragedModel, before the "
        "line with overlap.fully_shard, and then shard the copy too"
    )


def fully_shard(
    model: nn.Module, runtime: Runtime, *, replicate_over: str | None = None, **fsdp_options: Any
) -> nn.Module:
    """Apply FSDP2 to `model`, in place: to its experts, to each block, and to the rest.

    The experts are sharded over their replicas alone, and all else over all ranks. Blocks are the
    members of the `ModuleList` or `Sequential` that holds the MoE layers. For hybrid sharding,
    `replicate_over` names the mesh's axis along which ranks keep copies and not shards. Other
    keywords go to PyTorch's `fully_shard`.
    """
    if "mesh" in fsdp_options:
        raise ConfigError("fully_shard uses the runtime's ranks: give the runtime ep_size or mesh")
    check_wrappable(model, runtime)
    name = model._get_name()
    refuse_adapters_on_experts(model)
    layout = Layout(model, runtime)
    replicas, everyone = layout.experts(replicate_over), layout.dense(replicate_over)
    shards = replicas.shape[-1]

    def even_split(parameter: nn.Parameter) -> Shard:
        """FSDP2 cannot pad a dimension that is already sharded, nor any but the first."""
        for dimension, size in enumerate(local(parameter).shape):
            if size % shards == 0:
                return Shard(dimension)
        raise ConfigError(
            f"no dimension of a rank's expert weight, {list(local(parameter).shape)}, divides "
            f"among its {shards} replicas"
        )

    def placement(parameter: nn.Parameter) -> Any:
        asked = fsdp_options.get("shard_placement_fn")
        return (asked and asked(parameter)) or even_split(parameter)

    policy = fsdp_options.get("mp_policy")
    expert_options = _for_experts(fsdp_options, everyone.shape[-1])
    layout.adopt(replicas, everyone)
    for experts in expert_modules(model):
        options = {**expert_options, "shard_placement_fn": placement}
        sharded = Sharded.of(experts)
        if policy and policy.param_dtype and sharded and not sharded.users_own:
            # FSDP2 would round the routing weights too.
            options["mp_policy"] = replace(policy, cast_forward_inputs=False)
            experts.register_forward_pre_hook(partial(_cast_tokens, policy.param_dtype))
        fsdp.fully_shard(experts, mesh=replicas, **options)
        if shards == 1:
            experts.register_forward_pre_hook(_before_the_experts, prepend=True)
    for module in _units(model):
        if not isinstance(module, fsdp.FSDPModule):
            fsdp.fully_shard(module, mesh=everyone, **fsdp_options)
    if hasattr(model, "get_base_model") and hasattr(model, "generate"):
        # A PEFT model's `generate` calls the model inside, and so misses the hooks that gather.
        fsdp.register_fsdp_forward_method(model, "generate")
    if everyone.size() > 1:
        refuse_late_parameters(model)
    # FSDP2 renames the class, but Trainer tells by the name whether it must shift the labels.
    vars(model)["_get_name"] = lambda: name
    vars(model)["__deepcopy__"] = _refuse_copy
    return guard_stage(model, runtime)
