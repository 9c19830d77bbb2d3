"""Green contexts: sets of SMs that the hardware keeps apart.

They come from one split of the device. PyTorch's own `GreenContext.create` splits anew each time,
so two of those overlap.
"""

from collections.abc import Sequence
from typing import Any

import torch

from overlap.cuda import Stream, driver

#: Grants SMs in pairs and not in eights. It gives up clusters of more than two blocks.
_IGNORE_SM_COSCHEDULING = 1
_DEFAULT_STREAM = 1
_NON_BLOCKING = 1
#: The release that brought `cuGreenCtxStreamCreate`.
_LEAST_CUDA = 12050


def obstacle() -> str | None:
    """Why the driver cannot make them, if it cannot."""
    version = driver.call("cuDriverGetVersion")
    if version >= _LEAST_CUDA:
        return None
    return f"the driver runs CUDA {version // 1000}.{version % 1000 // 10}, and they need 12.5"


def split(device: torch.device, groups: int, sms: int) -> tuple[list[Any], Any]:
    """Up to `groups` resources of at least `sms` SMs each, and the resource that remains."""
    kind = driver.api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = driver.call("cuDeviceGetDevResource", driver.handle(device), kind)
    parts, made, rest = driver.call(
        "cuDevSmResourceSplitByCount", groups, whole, _IGNORE_SM_COSCHEDULING, sms
    )
    return parts[:made], rest


def streams(device: torch.device, resources: Sequence[Any], count: int) -> list[Stream]:
    """`count` streams whose kernels run on those SMs only.

    They are never destroyed: PyTorch's allocator remembers the streams that it has served.
    """
    description = driver.call("cuDevResourceGenerateDesc", list(resources), len(resources))
    context = driver.call("cuGreenCtxCreate", description, driver.handle(device), _DEFAULT_STREAM)
    sms = sum(resource.sm.smCount for resource in resources)
    handles = [
        driver.call("cuGreenCtxStreamCreate", context, _NON_BLOCKING, 0) for _ in range(count)
    ]
    return [Stream(device, torch.cuda.ExternalStream(int(at), device), sms) for at in handles]
