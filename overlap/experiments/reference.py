"""The layer as a plain loop over the experts, in one process: what results are checked against."""

import torch
from torch import Tensor

from overlap.experts import Weights


def experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, weights: Weights) -> Tensor:
    """The weighted sum of each token's experts, in the dtype of `x`. Differentiable."""
    out = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(weights.gate_up, weights.down, strict=True)):
        tokens, picks = (topk_ids == expert).nonzero(as_tuple=True)
        hidden = x[tokens] @ gate_up.to(x.dtype).T
        if weights.gate_up_bias is not None:
            hidden = hidden + weights.gate_up_bias[expert]
        result = weights.gate(hidden) @ down.to(x.dtype).T
        if weights.down_bias is not None:
            result = result + weights.down_bias[expert]
        out.index_add_(0, tokens, result * topk_weights[tokens, picks, None].to(x.dtype))
    return out


def worst_row(result: Tensor, expected: Tensor) -> float:
    """The largest error of any row, as a share of that row's norm or of a typical row's.

    One score for the whole tensor would hide a single misrouted token. NaN gives infinity.
    """
    if result.shape != expected.shape:
        return float("inf")
    if result.numel() == 0:
        return 0.0
    wide = torch.promote_types(expected.dtype, torch.float32)
    norms = torch.linalg.vector_norm(expected, dim=-1, dtype=wide)
    errors = torch.linalg.vector_norm(result.to(wide) - expected, dim=-1)
    scale = norms.clamp(min=float(norms.square().mean().sqrt()) + 1e-30)
    return float((errors / scale).nan_to_num(torch.inf, torch.inf).max())
