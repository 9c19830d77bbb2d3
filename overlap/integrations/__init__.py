"""Fitting the layer into transformers, other frameworks and PyTorch's own training tools."""

from overlap.integrations.checkpoint import has_checkpoint, load_checkpoint, save_checkpoint
from overlap.integrations.ddp import replicate
from overlap.integrations.description import describe
from overlap.integrations.dualpipe import dualpipev
from overlap.integrations.fsdp import fully_shard
from overlap.integrations.hf import from_pretrained, parallelize, save_pretrained
from overlap.integrations.joining import join
from overlap.integrations.megatron import adapt_megatron
from overlap.integrations.microbatches import forward_backward
from overlap.integrations.optim import clip_grad_norm_, param_groups
from overlap.integrations.torchtitan import adapt_torchtitan
from overlap.integrations.trainer import adapt_trainer

__all__ = [
    "adapt_megatron",
    "adapt_torchtitan",
    "adapt_trainer",
    "clip_grad_norm_",
    "describe",
    "dualpipev",
    "forward_backward",
    "from_pretrained",
    "fully_shard",
    "has_checkpoint",
    "join",
    "load_checkpoint",
    "parallelize",
    "param_groups",
    "replicate",
    "save_checkpoint",
    "save_pretrained",
]
