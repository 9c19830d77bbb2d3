"""DeepEP's interface on our transports. See docs/deep_ep.md."""

import sys
from typing import Any

import torch
from torch.distributed import ProcessGroup

from overlap.deep_ep import buffer, lane, utils
from overlap.deep_ep.buffer import Buffer, Config
from overlap.deep_ep.elastic import ElasticBuffer, EPHandle
from overlap.deep_ep.utils import EventHandle, EventOverlap
from overlap.errors import ConfigError
from overlap.runtime import Runtime

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "connect",
    "install",
    "topk_idx_t",
]

#: The dtype of the experts' ids that a dispatch returns.
topk_idx_t = torch.int64


def install(**settings: Any) -> None:
    """From here on, `import deep_ep` gives this package. Call it before a framework imports that.

    Args:
        **settings: As for `Runtime`, for the groups that are connected from now on.
    """
    ours = sys.modules[__name__]
    if (other := sys.modules.get("deep_ep")) not in (None, ours):
        raise ConfigError(f"{other} is imported already: call deep_ep.install() before that")
    lane.use_settings(settings)
    sys.modules.update({"deep_ep": ours, "deep_ep.buffer": buffer, "deep_ep.utils": utils})


def connect(group: ProcessGroup) -> Runtime:
    """The runtime behind a group's buffers. The first call for a group needs all ranks of the job.

    A group's first buffer does the same. So a program needs this call only if its ranks make their
    buffers at different times, as a pipeline's stages do.
    """
    return lane.of(group, Buffer.num_sms).runtime
