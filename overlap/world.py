"""Finds this process's device and its fellow ranks."""

import atexit
import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from overlap.errors import ConfigError, DeviceError


def choose_device(asked: str) -> torch.device:
    """Resolve the `device` setting. A GPU that is chosen for this rank becomes the current one."""
    if asked == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if asked != "auto":
            raise DeviceError(f"device is {asked}, but torch {torch.__version__} finds no GPU")
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if Path("/dev/nvidiactl").exists() and not hidden:
            warnings.warn(
                f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it, so "
                "overlap runs on the CPU. Install a torch that fits the driver, or set device: cpu",
                stacklevel=3,
            )
        return torch.device("cpu")

    count, index = torch.cuda.device_count(), torch.cuda.current_device()
    if ":" in asked:
        index = int(asked.partition(":")[2])
        if index >= count:
            raise ConfigError(f"device is {asked}, but this process sees {count} GPU(s)")
    elif index == 0:  # anything else is the program's own choice
        index = int(os.environ.get("LOCAL_RANK", 0)) % count
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join(device: torch.device) -> None:
    """Start the default process group from the launcher's environment, if there is none yet.

    It then lasts as long as the process, since the program and later runtimes use it too.
    """
    if dist.is_initialized() or "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        if os.environ["WORLD_SIZE"] == "1":
            return
        raise ConfigError(f"RANK and WORLD_SIZE are set, but {missing[0]} is not: use torchrun")
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
