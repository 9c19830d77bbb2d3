"""A small byte-level transformer whose feed-forward layers are ours."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overlap.config import Config, ModelConfig
from overlap.moe import MoE
from overlap.runtime import Runtime

VOCABULARY = 256
_HEAD_SIZE = 64
_EMBEDDING_SIZE = 0.1


class Attention(nn.Module):
    """Causal, with its norm and its residual."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        most = max(1, hidden // _HEAD_SIZE)
        self.heads = config.heads or next(n for n in range(most, 0, -1) if hidden % n == 0)
        self.norm = nn.RMSNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.projection = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        # Before torch 2.12, cuDNN's attention gives no result for an empty batch.
        mixed = (
            F.scaled_dot_product_attention(query, key, value, is_causal=True) if len(x) else value
        )
        return x + self.projection(mixed.transpose(1, 2).flatten(2))


class _WithLoss(torch.autograd.Function):
    """`x`, whose backward also minimises `factor * loss`. A pipeline has no other way to it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, factor: float) -> Tensor:
        ctx.grad = torch.full_like(loss, factor)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, ctx.grad, None


class _Block(nn.Module):
    def __init__(self, settings: Config, runtime: Runtime, loss_scale: float) -> None:
        super().__init__()
        config = settings.model
        self._balance = loss_scale if settings.router.balance_loss else 0
        self.attention, self.norm = Attention(config), nn.RMSNorm(config.hidden_size)
        self.moe = MoE(
            config.hidden_size,
            config.intermediate_size,
            config.num_experts,
            config.top_k,
            runtime,
            shared_experts=config.shared_experts,
            expert_dtype=config.expert_dtype,
            **settings.router.model_dump(),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.attention(x)
        y = self.moe(self.norm(x))
        if self._balance:
            y = _WithLoss.apply(y, self.moe.balance_loss(), self._balance)
        return x + y


class _Embedding(nn.Module):
    def __init__(self, length: int, hidden: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(VOCABULARY, hidden)
        # Of one size: under larger bytes, attention takes hundreds of steps to see the positions.
        nn.init.normal_(self.bytes.weight, std=_EMBEDDING_SIZE)
        self.positions = nn.Parameter(_EMBEDDING_SIZE * torch.randn(length, hidden))

    def forward(self, text: Tensor) -> Tensor:
        return self.bytes(text) + self.positions[: text.shape[1]]


class _Head(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.weight = nn.RMSNorm(hidden), nn.Linear(hidden, VOCABULARY, False).weight

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(x), self.weight).float()


def _parts(
    settings: Config, runtime: Runtime, loss_scale: float, stages: int
) -> Iterator[tuple[int, str, nn.Module]]:
    """The stage, the name and the module of each."""
    hidden, layers = settings.model.hidden_size, settings.model.layers
    yield 0, "embedding", _Embedding(settings.train.seq_len, hidden)
    for layer in range(layers):
        yield layer * stages // layers, f"block{layer}", _Block(settings, runtime, loss_scale)
    yield stages - 1, "head", _Head(hidden)


def byte_transformer(settings: Config, runtime: Runtime, loss_scale: float) -> list[nn.Sequential]:
    """Takes bytes, [batch, length], and gives the logits of each one's successor.

    The list is the whole model, or in a pipeline this rank's two stages. Every rank draws every
    part, so that the weights do not depend on the pipeline. `loss_scale` is the balance losses'.
    """
    stages = 2 * runtime.pp_size if runtime.pp_size > 1 else 1
    mine: dict[int, OrderedDict[str, nn.Module]] = {
        stage: OrderedDict() for stage in (runtime.pp_rank, stages - 1 - runtime.pp_rank)
    }
    with runtime.device:
        for stage, name, module in _parts(settings, runtime, loss_scale, stages):
            if stage in mine:
                mine[stage][name] = module
    return [nn.Sequential(modules) for modules in mine.values()]
