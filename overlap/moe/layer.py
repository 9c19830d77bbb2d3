"""The MoE layer."""

import inspect
from collections.abc import Iterable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap import experts
from overlap._torch_private import local_region
from overlap.a2a.header import FLOATS
from overlap.config import ExpertsConfig, RouterConfig
from overlap.config_errors import nearest
from overlap.errors import ConfigError, InputError
from overlap.moe import balancing
from overlap.moe.init import draw_like_linear
from overlap.moe.router import Router
from overlap.runtime import Runtime
from overlap.runtime.address import Address
from overlap.runtime.compiled import ADDRESS, call_experts
from overlap.runtime.engine import Engine
from overlap.runtime.run import check_input
from overlap.runtime.sharding import Sharded, local, spread
from overlap.runtime.tensor_parallel import Share


class _Projections(nn.Module):
    """The parameters of some experts, named as in transformers.

    With no gate the first two are `up_proj` and `up_proj_bias`.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        activation: str | experts.Activation,
        bias: bool,
        make: Any,
    ) -> None:
        super().__init__()
        self.hidden_size, self.intermediate_size, self.activation = hidden, intermediate, activation
        gated = experts.activation_of(activation, bias, ConfigError).gated
        first, outputs = ("gate_up_proj", 2 * intermediate) if gated else ("up_proj", intermediate)
        self._first = first
        self.register_parameter(first, nn.Parameter(make(outputs, hidden)))
        self.down_proj = nn.Parameter(make(hidden, intermediate))
        for name, size in ((f"{first}_bias", outputs), ("down_proj_bias", hidden)):
            self.register_parameter(name, nn.Parameter(make(size)) if bias else None)

    def weights(self) -> experts.Weights:
        """The parameters as they are now. FSDP2 swaps them around each call."""
        given = self.activation
        activation = experts.ACTIVATIONS[given] if isinstance(given, str) else given
        first, bias = getattr(self, self._first), getattr(self, self._first + "_bias")
        return experts.Weights(first, self.down_proj, bias, self.down_proj_bias, activation)

    def extra_repr(self) -> str:
        return f"{self.hidden_size} -> {self.intermediate_size}, activation={self.activation}"


class SharedExperts(_Projections):
    """The experts that every token gets, side by side as one wide one. Its parameters are dense."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weights and zero the biases."""
        for parameter in self.parameters():
            if parameter.dim() == 1:
                parameter.zero_()
            else:
                draw_like_linear(parameter)


class Experts(_Projections):
    """A layer's experts, spread over the ranks. Call it with the picks of any router.

    With several ranks the parameters are `Shard(0)` DTensors of the global shape. A mirrored rank
    has plain tensors with its own experts only.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        runtime: Runtime,
        activation: str | experts.Activation,
        bias: bool,
        expert_dtype: str,
        **placement: Any,
    ) -> None:
        count = runtime.engine.local_experts(num_experts)

        def make(*shape: int) -> Tensor:
            return spread(torch.empty(count, *shape, **placement), runtime.engine)

        super().__init__(hidden_size, intermediate_size, activation, bias, make)
        self.num_experts, self.runtime = num_experts, runtime
        Sharded.mark(self, runtime.engine, num_experts, expert_dtype)
        setattr(self, ADDRESS, Address(self))
        self.reset_parameters()

    @property
    def path(self) -> experts.Path | None:
        """How the last call ran, and why: `path.name` is `hopper`, `portable` or `torch`.

        It is None before the first call.
        """
        return Sharded.on(self).path

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weights and zero the biases.

        Each expert has a seed of its own, so the weights do not depend on the number of ranks.
        """
        if self.down_proj.is_meta:
            return
        runtime, seed = self.runtime, int(torch.randint(2**62, (), device="cpu"))
        count = runtime.engine.local_experts(self.num_experts)
        generator = torch.Generator(self.down_proj.device)
        for number, parameter in enumerate(self.weights()[:2]):
            shape, mine = (count, *parameter.shape[1:]), local(parameter)
            # FSDP2 shards a rank's experts once more, over their replicas.
            whole = mine if mine.shape == shape else mine.new_empty(shape)
            for index, matrix in enumerate(whole, runtime.ep_rank * count):
                generator.manual_seed(seed + 2 * index + number)
                draw_like_linear(matrix, generator)
            if whole is not mine:
                offsets, sizes = local_region(parameter)
                offsets[0] -= runtime.ep_rank * count
                part = (slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
                mine.copy_(whole[tuple(part)])
        for bias in self.weights()[2:4]:
            if bias is not None:
                local(bias).zero_()

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        shared: SharedExperts | None = None,
        share: Share | None = None,
    ) -> Tensor:
        """For each token, the weighted sum of its experts' outputs.

        Args:
            x: [tokens, hidden]. Ranks may have different numbers of tokens, or none.
            topk_ids: [tokens, top_k] integers. -1 is no pick, and a repeated id counts each time.
            topk_weights: [tokens, top_k].
            shared: The layer's `shared_experts`, to run them while the dispatch is in flight.
            share: Internal: under tensor parallelism, the tokens are this rank's share already.
        """
        extra = None if shared is None else shared.weights().map(lambda weight: weight[None])
        return call_experts(self, x, topk_ids, topk_weights, self.weights(), extra, share)

    def extra_repr(self) -> str:
        return f"{self.num_experts} x {super().extra_repr()}"


def _check_keywords(runtime: object, dtype: object, router: Iterable[str]) -> None:
    if not isinstance(getattr(runtime, "engine", None), Engine):
        raise ConfigError(f"runtime must be an overlap.Runtime, not {type(runtime).__name__}")
    if dtype not in (None, *FLOATS):
        raise ConfigError(f"dtype must be one of {', '.join(map(str, FLOATS))}, not {dtype!r}")
    known = [*inspect.getfullargspec(MoE).kwonlyargs, *RouterConfig.model_fields]
    for key in router:
        if key == "device":
            raise ConfigError("device: a layer is on its runtime's device; give it to Runtime")
        if key not in known:
            raise ConfigError(f"{key}: unknown key; did you mean {nearest(key, known)}?")


class MoE(nn.Module):
    """An expert-parallel Mixture-of-Experts layer: `[..., hidden]` in, the same shape out.

    Every rank must build the same layers, and call them, in the same order. An expert is
    `down(activation(gate(x)) * up(x))`. No token is ever dropped.

    Args:
        runtime: Gives the layer its ranks and its device.
        activation: `silu`, `gelu`, `gelu_tanh` or `relu`; `relu2`, which is squared and has no
            gate; or an `Activation`, such as a clamped SwiGLU.
        bias: Whether the experts' projections have biases.
        shared_experts: How many more experts of the same size every token gets, with weight 1.
        dtype: Of the parameters; by default PyTorch's default.
        expert_dtype: `fp8` rounds the operands of the routed experts' products to FP8. Parameters
            and gradients keep their dtype. See docs/fp8.md.
        **router: The keys of the YAML `router:` section: `scores`, `renormalize`, `scale`,
            `groups`, `top_groups`, `group_score_top`, `fp32_logits`, `balance_loss`, `bias_step`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        runtime: Runtime,
        *,
        activation: str | experts.Activation = "silu",
        bias: bool = False,
        shared_experts: int = 0,
        dtype: torch.dtype | None = None,
        expert_dtype: str | torch.dtype = "bf16",
        **router: Any,
    ) -> None:
        super().__init__()
        sizes = {
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "num_experts": num_experts,
            "top_k": top_k,
            "shared_experts": shared_experts,
        }
        for name, size in sizes.items():
            least = int(name != "shared_experts")
            if not isinstance(size, Integral) or size < least:
                raise ConfigError(f"{name} must be an integer of at least {least}, not {size!r}")
        hidden_size, intermediate_size, num_experts, top_k, shared_experts = map(
            int, sizes.values()
        )
        if top_k > num_experts:
            raise ConfigError(f"top_k is {top_k}, but there are only {num_experts} experts")
        formula = experts.activation_of(activation, bias, ConfigError)
        _check_keywords(runtime, dtype, router)
        config = RouterConfig.parse(router)
        precision = ExpertsConfig.parse({"expert_dtype": expert_dtype}).expert_dtype
        kind = {"activation": str(formula), "bias": bias, "expert_dtype": precision}
        runtime.engine.stage.require_same({**sizes, **kind, **config.model_dump()})
        default = torch.get_default_device()
        placement = {
            "device": default if default.type == "meta" else runtime.device,
            "dtype": dtype,
        }
        self.router = Router(hidden_size, num_experts, top_k, config, runtime, **placement)
        self.experts = Experts(
            hidden_size,
            intermediate_size,
            num_experts,
            runtime,
            activation,
            bias,
            precision,
            **placement,
        )
        self.shared_experts = None
        if shared_experts:
            width, make = shared_experts * intermediate_size, partial(torch.empty, **placement)
            self.shared_experts = SharedExperts(hidden_size, width, activation, bias, make)
            self.shared_experts.reset_parameters()
        balancing.watch_layer(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        balancing.watch_layer(self)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Route the tokens and run their experts.

        Args:
            x: [..., hidden]. Under sequence parallelism a DTensor, and then so is the result.
            mask: [...], false or 0 for padding, which is not sent, not counted, and comes out as 0.
        """
        self._check(x, mask)
        if (same := Sharded.on(self.experts).same_tokens) or type(x) is DTensor:
            share = Share(x, same)
            mask = None if mask is None else share.take(mask)
            return share.give(self._run(share.take(x), mask, share=share))
        return self._run(x, mask)

    def _run(self, x: Tensor, mask: Tensor | None, **share: Share) -> Tensor:
        """`share` is passed on only if there is one, since a user's own router may not take it."""
        tokens = x.flatten(0, -2) if x.dim() > 1 else x[None]
        real = None if mask is None else mask.reshape(-1).bool()
        if real is not None:
            tokens = torch.where(real[:, None], tokens, 0)  # padding may hold anything, even NaN
        ids, weights = self.router(tokens, real, **share)
        # Now: another micro-batch may be recomputed in between.
        load = None if weights.requires_grad else self.router.load_of(ids)
        y = self.experts(tokens, ids, weights, shared=self.shared_experts, **share)
        if load is not None:  # the router could not count the pass by the weights
            y = self.router.count_in_backward(y, load)
        return y if x.dim() == 2 else y.view(x.shape)

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        check_input(
            Sharded.on(self.experts).engine.device, x, self.experts.hidden_size, self.router.weight
        )
        if mask is not None and (not isinstance(mask, Tensor) or mask.is_floating_point()):
            # An additive mask has 0 for the real tokens.
            raise InputError(
                "mask must be a tensor of bools or integers, and false or 0 for padding"
            )
        if mask is not None and (mask.shape != x.shape[:-1] or mask.device != x.device):
            raise InputError(
                f"mask must be {list(x.shape[:-1])} on {x.device}, not {list(mask.shape)} on "
                f"{mask.device}"
            )

    def balance_loss(self) -> Tensor:
        """The last forward pass's balance loss, times its factor. Add it to your loss."""
        return self.router.take_balance_loss()
