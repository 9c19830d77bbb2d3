"""Picks each token's experts, and keeps their loads even."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overlap._torch_private import in_backward_pass
from overlap.config import RouterConfig
from overlap.errors import InputError
from overlap.moe.init import draw_like_linear
from overlap.router import Rule, can_fuse, route, route_fused
from overlap.runtime import Runtime
from overlap.runtime.address import Address
from overlap.runtime.compiled_loads import record_load
from overlap.runtime.tensor_parallel import Share


class Router(nn.Module):
    """Scores the experts and takes the top k. Scores, weights and the bias are at least fp32.

    Attributes:
        bias: [experts]. Added to the scores for choosing, but not for weighting; or None.
        last_load: [experts], int64. This rank's picks of each expert in the last call.
        load: The same, summed over the training passes since the last optimizer step; None
            before the first.
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        config: RouterConfig,
        runtime: Runtime,
        **placement: Any,
    ) -> None:
        super().__init__()
        config.check_groups(num_experts, top_k)
        self.top_k, self.config, self.runtime = top_k, config, runtime
        self._rule = Rule(
            top_k, config.scores == "sigmoid", config.renormalize, config.scale,
            config.groups, config.top_groups or config.groups, config.group_score_top,
        )  # fmt: skip
        self._has_kernels = runtime.config.kernels != "torch"
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, **placement))
        bias = torch.empty(num_experts, device=self.weight.device, dtype=torch.float32)
        self.register_buffer("bias", None if config.bias_step is None else bias)
        self.load: Tensor | None = None
        self.last_load: Tensor | None = None
        self._loss: Tensor | None = None
        self._address = Address(self)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight as `nn.Linear` does, and zero the bias."""
        draw_like_linear(self.weight)
        if self.bias is not None:
            self.bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting the module leaves the bias in fp32: bf16 would round its steps away."""
        exact = self.bias
        super()._apply(fn, recurse)
        if exact is not None and self.bias is not None and self.bias.dtype != exact.dtype:
            self.bias = exact.to(self.bias.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loss": None}  # a graph cannot be copied

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, share: Share | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ids and the weights, [tokens, top_k]. Where `mask` is false they are -1 and 0.

        `share` is internal, as for `Experts`.
        """
        config, weight = self.config, share.dense(self.weight) if share else self.weight
        if config.fp32_logits:
            wide = torch.promote_types(x.dtype, torch.float32)
            with torch.autocast(self.runtime.device.type, enabled=False):
                logits = F.linear(x.to(wide), weight.to(wide))
        else:
            logits = F.linear(x, weight)
        arguments = (self._rule, logits, self.bias, mask)
        # The compiler fuses the reference by itself, and with its neighbours.
        fuses = self._has_kernels and not torch.compiler.is_compiling() and can_fuse(*arguments)
        ids, weights, scores, load = (route_fused if fuses else route)(*arguments)
        loss = self._balance_loss(scores, load, mask, share) if config.balance_loss else None
        if not torch.compiler.is_dynamo_compiling():
            self._record(weights, load, loss)
            return ids, weights
        if loss is not None:
            self._loss = loss
        return ids, record_load(weights, load, self._address.number, self.training)

    def _balance_loss(
        self, scores: Tensor, load: Tensor, mask: Tensor | None, share: Share | None
    ) -> Tensor:
        """Each expert's share of the picks times its share of the scores; 1 when all are even."""
        shares = scores / (scores.sum(1, keepdim=True) + 1e-20)
        total = (shares if mask is None else shares * mask[:, None]).sum(0)
        if share:
            total, load = share.total(total), share.total(load)
        picks = load.sum().clamp(min=1).to(total.dtype)
        even = len(load) * self.top_k * (load * total).sum() / picks.square()
        return self.config.balance_loss * even

    @torch.compiler.disable
    def _record(self, weights: Tensor, load: Tensor, loss: Tensor | None) -> None:
        # Not through `Module.__setattr__`, which takes longer than the kernel's launch.
        vars(self)["last_load"] = load
        self.count_in_backward(weights, load)
        if not in_backward_pass():  # a recomputed loss is of use to nobody, and would hold a graph
            vars(self)["_loss"] = loss

    def take_balance_loss(self) -> Tensor:
        """See `MoE.balance_loss`."""
        loss, self._loss = self._loss, None
        if loss is None:
            raise InputError(
                "there is no balance loss: build the layer with balance_loss above 0, and take the "
                "loss once after each forward pass"
            )
        trains = self.training and torch.is_grad_enabled() and self.weight.requires_grad
        if trains and not loss.requires_grad:
            raise InputError(
                "the balance loss has no gradient, since the layer ran without a graph. With "
                "activation checkpointing, pass use_reentrant=False"
            )
        return loss

    def load_of(self, ids: Tensor) -> Tensor | None:
        """`last_load`, given the last call's picks. A compiled graph cannot read the attribute."""
        if not torch.compiler.is_dynamo_compiling():
            return self.last_load
        return (ids[:, :, None] == torch.arange(len(self.weight), device=ids.device)).sum((0, 1))

    def count_in_backward(self, output: Tensor, load: Tensor) -> Tensor:
        """Add a call's picks to `load` when the result, which is `output`, gets its gradient.

        That happens once for each training pass, recomputed or not, and never in evaluation.
        """
        if self.training and output.requires_grad:
            if torch.compiler.is_dynamo_compiling():
                return record_load(output, load, self._address.number, True)
            output.register_hook(lambda _: self._add_load(load))
        return output

    def _add_load(self, load: Tensor) -> None:
        """In place, so that a graph's replays count too."""
        if self.load is None or self.load.device != load.device:
            self.load = torch.zeros_like(load)
        self.load += load

    def extra_repr(self) -> str:
        changed = self.config.model_dump(exclude_defaults=True)
        return ", ".join(
            f"{key}={value}" for key, value in {"top_k": self.top_k, **changed}.items()
        )
