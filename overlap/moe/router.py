"""Picks each token's experts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Router(nn.Module):
    """Softmax over the experts, the top k of them, and weights that sum to one."""

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = nn.Parameter(
            torch.empty(num_experts, hidden_size, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight as `nn.Linear` does."""
        bound = 1 / math.sqrt(self.weight.shape[1])
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and the weights, [tokens, top_k]. The weights are at least fp32."""
        logits = F.linear(x, self.weight)
        best, ids = logits.topk(self.top_k, dim=-1)
        # The same as a softmax over all the experts, renormalised over the chosen.
        return ids, best.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"
