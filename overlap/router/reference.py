"""The router in plain PyTorch: the CPU path, the one that `torch.compile` sees, and the oracle."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """How a token's picks follow from its logits. The names are those of `RouterConfig`."""

    top_k: int
    sigmoid: bool
    renormalize: bool
    scale: float
    groups: int
    top_groups: int
    group_score_top: int


class Picks(NamedTuple):
    """Scores and weights are at least fp32."""

    #: [tokens, top_k], the best first. Padding has -1 and 0.
    ids: Tensor
    weights: Tensor
    #: [tokens, experts]
    scores: Tensor
    #: [experts]: how often each is picked.
    load: Tensor


def scores_of(rule: Rule, logits: Tensor) -> Tensor:
    """[tokens, experts]"""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.sigmoid() if rule.sigmoid else logits.softmax(-1)


def weights_of(rule: Rule, scores: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor:
    """The routing weights of these picks."""
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if rule.scale != 1:
        weights = weights * rule.scale
    return weights if mask is None else weights * mask[:, None]


def _choose(rule: Rule, scores: Tensor) -> Tensor:
    if rule.top_groups < rule.groups:
        grouped = scores.unflatten(1, (rule.groups, -1))
        best = grouped.topk(min(rule.group_score_top, grouped.shape[2])).values.sum(2)
        closed = torch.ones_like(best, dtype=torch.bool)
        closed.scatter_(1, best.topk(rule.top_groups).indices, False)
        scores = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    return scores.topk(rule.top_k).indices


def route(rule: Rule, logits: Tensor, bias: Tensor | None, mask: Tensor | None) -> Picks:
    """`bias` counts for choosing, but not for weighting. `mask` is false for padding."""
    scores = scores_of(rule, logits)
    ids = _choose(rule, scores.detach() if bias is None else scores.detach() + bias)
    weights = weights_of(rule, scores, ids, mask)
    if mask is not None:
        ids = torch.where(mask[:, None], ids, -1)
    picks = ids.flatten()
    load = picks.new_zeros(scores.shape[1]).scatter_add_(0, picks.clamp(min=0), (picks >= 0).long())
    return Picks(ids, weights, scores, load)
