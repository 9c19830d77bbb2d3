"""A small byte-level transformer whose feed-forward layers are ours."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overlap.config import Config
from overlap.moe import MoE
from overlap.runtime import Runtime

VOCABULARY = 256
_HEAD_SIZE = 64


class _Block(nn.Module):
    def __init__(self, settings: Config, runtime: Runtime) -> None:
        super().__init__()
        config = settings.model
        hidden = config.hidden_size
        most = max(1, hidden // _HEAD_SIZE)
        self.heads = config.heads or next(n for n in range(most, 0, -1) if hidden % n == 0)
        self.attention_norm, self.moe_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.projection = nn.Linear(hidden, hidden, bias=False)
        self.moe = MoE(
            hidden,
            config.intermediate_size,
            config.num_experts,
            config.top_k,
            runtime,
            shared_experts=config.shared_experts,
            **settings.router.model_dump(),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.moe(self.moe_norm(x))


class ByteTransformer(nn.Module):
    """Takes bytes, [batch, length], and gives the logits of each one's successor."""

    def __init__(self, settings: Config, runtime: Runtime) -> None:
        super().__init__()
        config, length = settings.model, settings.train.seq_len
        with runtime.device:
            self.embedding = nn.Embedding(VOCABULARY, config.hidden_size)
            self.positions = nn.Parameter(0.1 * torch.randn(length, config.hidden_size))
            self.blocks = nn.Sequential(*(_Block(settings, runtime) for _ in range(config.layers)))
            self.norm = nn.RMSNorm(config.hidden_size)
            self.head = nn.Linear(config.hidden_size, VOCABULARY, bias=False)

    def forward(self, text: Tensor) -> Tensor:
        x = self.embedding(text) + self.positions[: text.shape[1]]
        return self.head(self.norm(self.blocks(x)))
