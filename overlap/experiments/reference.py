"""The layer as a plain loop over the experts, in one process: what results are checked against."""

from typing import Any

import torch
from torch import Tensor

from overlap.experts import Weights


def _four_bits(tensor: Tensor) -> Tensor:
    """What FP8 does to all numbers but those below 2^-13 of their tile's largest."""
    mantissa, exponent = torch.frexp(tensor)
    return torch.ldexp((16 * mantissa).round() / 16, exponent)


class _Rounded(torch.autograd.Function):
    """Rounds a tensor, or with `back` its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, back: bool) -> Tensor:
        ctx.back = back
        return tensor.clone() if back else _four_bits(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _four_bits(grad) if ctx.back else grad, None


def _times(rows: Tensor, matrix: Tensor, fp8: bool) -> Tensor:
    matrix = matrix.to(rows.dtype)
    if not fp8:
        return rows @ matrix.T
    return _Rounded.apply(_Rounded.apply(rows, False) @ _Rounded.apply(matrix, False).T, True)


def experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weights: Weights,
    *,
    fp8_rows: bool = False,
    fp8_experts: bool = False,
) -> Tensor:
    """The weighted sum of each token's experts, in the dtype of `x`. Differentiable."""
    fp8_rows |= fp8_experts
    x, out = _Rounded.apply(x, False) if fp8_rows else x, torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(weights.gate_up, weights.down, strict=True)):
        tokens, picks = (topk_ids == expert).nonzero(as_tuple=True)
        weight = topk_weights[tokens, picks, None].to(x.dtype)
        hidden = _times(x[tokens], gate_up, fp8_experts)
        if weights.gate_up_bias is not None:
            hidden = hidden + weights.gate_up_bias[expert]
        result = _times(weights.activation.weighted(hidden, weight), down, fp8_experts)
        if weights.down_bias is not None:
            result = result + weights.down_bias[expert] * weight
        out.index_add_(0, tokens, result)
    return _Rounded.apply(out, True) if fp8_rows else out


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
