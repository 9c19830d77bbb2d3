"""What NCCL, and PyTorch's two back ends for it, have to be told."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist


def is_rewritten() -> bool:
    """Whether the back end is the one that torch 2.15 brought."""
    return torch.__version__ >= (2, 15)  # type: ignore[operator]


def order_communicators() -> None:
    """Ours, DDP's and FSDP2's run at once, which may deadlock unless NCCL orders their launches.

    It reads this once, at the process's first collective.
    """
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def leave_failures_to_us() -> dict[str, str]:
    """The environment for a group whose calls only queue, and whose faults end no process.

    The old back end's watchdog ends the process on a fault of the GPU. Blocking waits turn it off,
    and block nothing, since our calls return no `Work` there. In the new one they would block the
    host, and the watchdog heeds the first setting.
    """
    blocking = "0" if is_rewritten() else "1"
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_BLOCKING_WAIT": blocking}


def bind(
    store: dist.Store, rank: int, ranks: int, device: torch.device, timeout: timedelta
) -> torch.device | None:
    """The `device_id` for the default group. All ranks call it.

    Without one, the new back end picks a GPU by the rank's number. It also connects at once, and
    NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    """
    if device.type != "cuda" or not is_rewritten():
        return None
    gpu = f"gpu/{torch.cuda.get_device_properties(device).uuid}"
    store.add(gpu, 1)
    if store.add("gpu/counted", 1) == ranks:
        store.set("gpu/all", "")
    store.wait(["gpu/all"], timeout)
    if store.add(gpu, 0) > 1:
        os.environ.setdefault("NCCL_HOSTID", f"overlap-rank-{rank}")
    return device
