"""Hides a Mixture-of-Experts model's communication behind its computation."""

from overlap.errors import OverlapError
from overlap.integrations import clip_grad_norm_, param_groups, replicate
from overlap.moe import Dispatched, MoE
from overlap.runtime import Runtime

__all__ = [
    "Dispatched",
    "MoE",
    "OverlapError",
    "Runtime",
    "clip_grad_norm_",
    "param_groups",
    "replicate",
]
