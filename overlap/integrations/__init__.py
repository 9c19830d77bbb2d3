"""Fitting the layer into PyTorch's own training tools."""

from overlap.integrations.ddp import replicate
from overlap.integrations.optim import clip_grad_norm_, param_groups

__all__ = ["clip_grad_norm_", "param_groups", "replicate"]
