"""A rank's experts as Megatron's parameters, stacked as our kernels read them.

Megatron has a parameter for each expert, and its distributed optimizer moves those to places of
its own. So they cannot stay views of a stack, and each projection becomes one parameter.
"""

from typing import Any

import torch
from torch import Tensor, nn

from overlap.errors import CheckpointError, ConfigError
from overlap.experts import FUNCTIONS
from overlap.runtime import Runtime

_PROJECTIONS = ("linear_fc1", "linear_fc2")


def activation_of(config: Any) -> str:
    """Our name for the experts' activation."""
    for name, function in FUNCTIONS.items():
        if config.activation_func is function:
            return name
    raise ConfigError(
        f"activation_func is {config.activation_func!r}, but adapt_megatron needs silu, gelu or "
        "relu of torch.nn.functional"
    )


def parameters_of(experts: Any) -> dict[str, list[Tensor]]:
    """Each expert's parameters by the stack that they go into, such as `linear_fc1.weight`."""
    given, stacks = dict(experts.named_parameters()), dict[str, list[Tensor]]()
    count = getattr(experts, "num_local_experts", 0)
    for stack in (f"{owner}.{kind}" for owner in _PROJECTIONS for kind in ("weight", "bias")):
        for pattern in ("local_experts.{number}.{stack}", "{stack}{number}"):
            names = [pattern.format(number=number, stack=stack) for number in range(count)]
            if names and all(name in given for name in names):
                stacks[stack] = [given.pop(name) for name in names]
    if given or not stacks:
        raise ConfigError(
            "adapt_megatron takes SequentialMLP or TEGroupedMLP with a weight for each expert, not "
            f"{type(experts).__name__} with the parameters {sorted(given)[:4]}"
        )
    for stack, parts in stacks.items():
        if any(type(p) is not nn.Parameter or p.is_meta or hasattr(p, "main_grad") for p in parts):
            raise ConfigError(
                "adapt_megatron needs plain weights with values: call it before the model is "
                "wrapped in DDP or FSDP, and do not build the model on the meta device"
            )
        if len({part.requires_grad for part in parts}) > 1:
            raise ConfigError(f"{stack} must be frozen in all of a layer's experts, or in none")
    return stacks


def _stacked(parts: list[Tensor]) -> nn.Parameter:
    """With the attributes by which Megatron knows an expert's weight, such as `allreduce`."""
    stack = nn.Parameter(torch.stack([part.detach() for part in parts]), parts[0].requires_grad)
    vars(stack).update(vars(parts[0]))
    if vars(stack).get("partition_dim", -1) >= 0:
        vars(stack)["partition_dim"] += 1
    return stack


class _Projection(nn.Module):
    """It is called for its parameters, since Megatron waits for their all-gather in a hook."""

    def __init__(self, weights: list[Tensor], biases: list[Tensor] | None) -> None:
        super().__init__()
        self.weight, self.bias = _stacked(weights), _stacked(biases) if biases else None
        self.register_load_state_dict_pre_hook(_drop_extra_states)

    def forward(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.weight.shape))


def _drop_extra_states(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for name in [name for name in state if name.startswith(f"{prefix}_extra_state")]:
        del state[name]


class StackedExperts(nn.Module):
    """Dispatch, experts and combine. Its distributed checkpoints are those of the stock experts."""

    def __init__(self, stock: nn.Module, config: Any, runtime: Runtime) -> None:
        super().__init__()
        stacks = parameters_of(stock)
        self.linear_fc1, self.linear_fc2 = (
            _Projection(stacks[f"{name}.weight"], stacks.get(f"{name}.bias"))
            for name in _PROJECTIONS
        )
        self.num_local_experts = len(self.linear_fc1.weight)
        self._activation, self._runtime = activation_of(config), runtime
        self.train(stock.training)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """The second result is a bias that is still to be added."""
        (gate_up, first), (down, second) = self.linear_fc1(), self.linear_fc2()
        y = self._runtime.experts(
            x, ids, weights, gate_up, down, self._activation, gate_up_bias=first, down_bias=second
        )
        return y, None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Megatron stores all ranks' experts as one stack too, and this rank has a run of it."""
        from megatron.core.dist_checkpointing import ShardedTensor
        from megatron.core.transformer.utils import make_sharded_object_for_checkpoint

        if (metadata or {}).get("singleton_local_shards"):
            raise CheckpointError("adapt_megatron's experts need singleton_local_shards off")
        runtime, axis, count = self._runtime, len(sharded_offsets), self.num_local_experts
        runtime.check()
        replica = (0, 0, self._replica())
        entries = {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{name}", parameter, *sharded_offsets,
                (axis, runtime.ep_rank, runtime.ep_size), replica_id=replica, prepend_axis_num=axis,
            )
            for name, parameter in self.named_parameters()
        }  # fmt: skip
        # The stock experts look for these when they load.
        for name in (f"{owner}._extra_state" for owner in _PROJECTIONS):
            for number in range(count):
                place = (axis, runtime.ep_rank * count + number, runtime.ep_size * count)
                entries[f"{prefix}{name}{number}"] = make_sharded_object_for_checkpoint(
                    None, f"{prefix}experts.{name}", (*sharded_offsets, place), replica
                )
        return entries

    def _replica(self) -> int:
        """Which copy of its experts this rank holds. Only the first is written."""
        from megatron.core import parallel_state

        return parallel_state.get_expert_data_parallel_rank()
