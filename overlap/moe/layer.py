"""The MoE layer."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from overlap import experts
from overlap.config import nearest
from overlap.errors import ConfigError, InputError
from overlap.moe.engine import dense
from overlap.moe.function import ExpertParallel, Recipe
from overlap.moe.router import Router

if TYPE_CHECKING:
    from overlap.runtime import Runtime


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Experts(nn.Module):
    """A layer's experts, spread over the ranks. Call it with the picks of any router.

    With several ranks the parameters are `Shard(0)` DTensors of the global shape. A mirrored rank
    has plain tensors with its own experts only.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        runtime: "Runtime",
        activation: str,
        bias: bool,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.activation, self.runtime = num_experts, activation, runtime
        #: How the last call ran the experts, and why: `path.name` is `hopper` or `torch`.
        self.path: experts.Path | None = None
        count = runtime.engine.local_experts(num_experts)
        self._number = runtime.engine.number_layer()

        def parameter(*shape: int) -> nn.Parameter:
            mine = torch.empty(count, *shape, device=runtime.device, dtype=dtype)
            if runtime.mesh is not None:
                mine = DTensor.from_local(mine, runtime.mesh, [Shard(0)], run_check=False)
            return nn.Parameter(mine)

        self.gate_up_proj = parameter(2 * intermediate_size, hidden_size)
        self.down_proj = parameter(hidden_size, intermediate_size)
        self.register_parameter(
            "gate_up_proj_bias", parameter(2 * intermediate_size) if bias else None
        )
        self.register_parameter("down_proj_bias", parameter(hidden_size) if bias else None)
        self.reset_parameters()
        self.register_state_dict_pre_hook(_check_before_saving)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weights as `nn.Linear` does, and zero the biases.

        Each expert has a seed of its own, so the weights do not depend on the number of ranks.
        """
        seed = int(torch.randint(2**62, (), device="cpu"))
        gate_up, down = local(self.gate_up_proj), local(self.down_proj)
        generator = torch.Generator(gate_up.device)
        for index, matrices in enumerate(zip(gate_up, down, strict=True)):
            generator.manual_seed(seed + self.runtime.rank * len(gate_up) + index)
            for matrix in matrices:
                bound = 1 / math.sqrt(matrix.shape[1])
                matrix.uniform_(-bound, bound, generator=generator)
        for bias in (self.gate_up_proj_bias, self.down_proj_bias):
            if bias is not None:
                local(bias).zero_()

    def local_weights(self, dtype: torch.dtype) -> experts.Weights:
        """This rank's experts in `dtype`, differentiably."""

        def prepare(parameter: Tensor | None) -> Any:
            return None if parameter is None else dense(local(parameter).to(dtype))

        parameters = (
            self.gate_up_proj,
            self.down_proj,
            self.gate_up_proj_bias,
            self.down_proj_bias,
        )
        gate_up, down, gate_up_bias, down_bias = map(prepare, parameters)
        return experts.Weights(gate_up, down, gate_up_bias, down_bias, self.activation)

    def check_input(self, x: Tensor) -> None:
        """Raise if the last dimension, the device or the dtype of `x` does not fit the weights."""
        weight = self.down_proj
        if not isinstance(x, Tensor) or x.shape[-1:] != (self.hidden_size,):
            got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise InputError(f"x must be [..., {self.hidden_size}], not {got}")
        if not x.device == weight.device == self.runtime.device:
            raise InputError(
                f"x is on {x.device} and the weights are on {weight.device}, but both must be on "
                f"the runtime's device, {self.runtime.device}"
            )
        casts = torch.is_autocast_enabled(x.device.type) and x.is_floating_point()
        if x.dtype != weight.dtype and not casts:
            raise InputError(
                f"x is {x.dtype}, but the weights are {weight.dtype}: cast one, or use autocast"
            )

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """For each token, the weighted sum of its experts' outputs.

        Args:
            x: [tokens, hidden]. Ranks may have different numbers of tokens, or none.
            topk_ids: [tokens, top_k] integers. -1 is no pick, and a repeated id counts each time.
            topk_weights: [tokens, top_k].
        """
        self.check_input(x)
        engine = self.runtime.engine
        engine.modules.add(self)
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        tokens, weights = engine.tokens(x, topk_ids, topk_weights), self.local_weights(x.dtype)
        inputs = (*tokens.tensors(), *weights.tensors())
        grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
        self.path = experts.choose(weights, topk_ids.shape[1], engine.config.kernels)
        scale = 1 / self.runtime.world_size if engine.config.expert_grads == "mean" else 1.0
        call = engine.plan(
            tokens,
            layer=self._number,
            experts=self.num_experts,
            chunks=engine.chunks,
            grad=grad,
            counts=self.path.forward.needs_counts,
        )
        y = ExpertParallel.apply(Recipe(call, self.path, self.activation, scale), *inputs)
        call.plan.confirm()
        return y

    def extra_repr(self) -> str:
        return (
            f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size}), "
            f"activation={self.activation}"
        )


def _check_before_saving(module: Experts, *_: Any) -> None:
    module.runtime.check()


class MoE(nn.Module):
    """An expert-parallel Mixture-of-Experts layer: `[..., hidden]` in, the same shape out.

    Every rank must build the same layers, and call them, in the same order. An expert is
    `down(activation(gate(x)) * up(x))`. No token is ever dropped.

    Args:
        runtime: Gives the layer its ranks and its device.
        activation: `silu`, `gelu`, `gelu_tanh` or `relu`.
        bias: Whether the experts' projections have biases.
        dtype: Of the parameters; by default PyTorch's default.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        runtime: "Runtime",
        *,
        activation: str = "silu",
        bias: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "num_experts": num_experts,
            "top_k": top_k,
        }
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ConfigError(f"{name} must be a positive integer, not {size!r}")
        if top_k > num_experts:
            raise ConfigError(f"top_k is {top_k}, but there are only {num_experts} experts")
        if activation not in experts.ACTIVATIONS:
            raise ConfigError(
                f"activation {activation!r} is not one of {', '.join(experts.ACTIVATIONS)}; "
                f"did you mean {nearest(str(activation), experts.ACTIVATIONS)}?"
            )
        self.router = Router(hidden_size, num_experts, top_k, runtime.device, dtype)
        self.experts = Experts(
            hidden_size, intermediate_size, num_experts, runtime, activation, bias, dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        """Route the tokens and run their experts."""
        self.experts.check_input(x)
        tokens = x.reshape(-1, x.shape[-1])
        return self.experts(tokens, *self.router(tokens)).view(x.shape)
