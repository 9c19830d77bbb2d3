"""Hides a Mixture-of-Experts model's communication behind its computation.

The public API is what docs/api.md lists: these names and `overlap.errors`. The rest is internal.
"""

from overlap import deep_ep
from overlap.errors import OverlapError
from overlap.experiments.api import sweep, trace, tune
from overlap.experts import Activation
from overlap.integrations import (
    adapt_megatron,
    adapt_torchtitan,
    adapt_trainer,
    clip_grad_norm_,
    describe,
    dualpipev,
    forward_backward,
    from_pretrained,
    fully_shard,
    has_checkpoint,
    join,
    load_checkpoint,
    parallelize,
    param_groups,
    replicate,
    save_checkpoint,
    save_pretrained,
)
from overlap.moe import MoE
from overlap.runtime import Dispatched, Runtime

__all__ = [
    "Activation",
    "Dispatched",
    "MoE",
    "OverlapError",
    "Runtime",
    "adapt_megatron",
    "adapt_torchtitan",
    "adapt_trainer",
    "clip_grad_norm_",
    "deep_ep",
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
    "sweep",
    "trace",
    "tune",
]
