"""What a process can see by itself: its software, its GPUs and its environment."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from overlap.a2a import NCCL_OVERRIDES
from overlap.cuda import cache, driver, packages
from overlap.errors import DeviceError
from overlap.experiments.doctor.finding import Finding, Level

_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "cuda-bindings", "mpi4py", "transformers")
#: For a variable: the values that do harm, what they do, and how bad that is.
_HARMFUL = {
    "CUDA_DEVICE_MAX_CONNECTIONS": ("1", "puts all streams in one hardware queue", Level.PROBLEM),
    "CUDA_LAUNCH_BLOCKING": ("1", "runs one kernel at a time", Level.PROBLEM),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": ("1", "makes every free wait for the GPU", Level.PROBLEM),
    "TORCH_NCCL_BLOCKING_WAIT": ("1", "blocks the host in every collective", Level.PROBLEM),
    "TORCH_DISTRIBUTED_DEBUG": ("DETAIL", "adds a barrier to every collective", Level.PROBLEM),
    **dict.fromkeys(NCCL_OVERRIDES, (".+", "overrides NCCL's share of comm_sms", Level.PROBLEM)),
    "NCCL_IB_DISABLE": ("1", "keeps NCCL off InfiniBand and RoCE", Level.NOTE),
    "NCCL_NET": ("Socket", "keeps NCCL off InfiniBand and RoCE", Level.NOTE),
    "NCCL_P2P_DISABLE": ("1", "keeps NCCL off NVLink", Level.NOTE),
    "NCCL_SOCKET_IFNAME": ("=?lo", "keeps NCCL on this machine", Level.NOTE),
    "GLOO_SOCKET_IFNAME": ("lo", "keeps gloo on this machine", Level.NOTE),
}
_SHOWN = ("CUDA_", "NCCL_", "TORCH_NCCL_", "GLOO_", "PYTORCH_ALLOC", "PYTORCH_CUDA_ALLOC")


def versions() -> dict[str, str]:
    """Those that all ranks should have in common."""
    found = {
        "overlap": packages.installed("moe-overlap") or "from source",
        "torch": torch.__version__,
    }
    if torch.cuda.is_available():
        found["CUDA"] = str(torch.version.cuda)
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def software() -> Iterator[Finding]:
    """Versions, and where compiled kernels go."""
    found = {**versions(), "Python": platform.python_version()}
    found |= {name: version for name in _PACKAGES if (version := packages.installed(name))}
    yield Finding("versions", ", ".join(f"{name} {version}" for name, version in found.items()))
    # With a GPU, making the runtime says so. A login node has none, but shares its packages.
    if not torch.cuda.is_available() and (problem := packages.mismatch()):
        yield Finding("versions", "a GPU would refuse these packages", Level.NOTE, problem)
    folder = cache.directory()
    if not os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
        advice = "Point XDG_CACHE_HOME at a folder that can be written"
        yield Finding("cache", f"{folder} is read-only: each run compiles anew", Level.NOTE, advice)


def gpus(asked: str) -> Iterator[Finding]:
    """The GPUs that this process sees. `asked` is the `device` setting."""
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if Path("/dev/nvidiactl").exists() and not hidden and asked != "cpu":
            advice = "Install a torch whose CUDA is no newer than the one that nvidia-smi shows"
            yield Finding("GPUs", "there is one, but torch cannot use it", Level.PROBLEM, advice)
        else:
            yield Finding("GPUs", "none, so ranks run on the CPU")
        return
    cards = [torch.cuda.get_device_properties(at) for at in range(torch.cuda.device_count())]
    kinds = [
        f"{card.name} (sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, "
        f"{card.total_memory / 2**30:.0f} GiB)"
        for card in cards
    ]
    text = ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
    with suppress(DeviceError):  # making the runtime says what is missing
        major, minor = divmod(driver.call("cuDriverGetVersion"), 1000)
        text += f"; the driver runs CUDA {major}.{minor // 10}"
    yield Finding("GPUs", text)
    if pairs := [(a, b) for a in range(len(cards)) for b in range(len(cards)) if a != b]:
        direct = sum(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
        yield Finding("GPUs", f"peer access between {direct} of {len(pairs)} ordered pairs")


def environment() -> Iterator[Finding]:
    """The settings of CUDA, NCCL and gloo."""
    harmless, size = [], os.environ.get("WORLD_SIZE")
    all_here = size is not None and size == os.environ.get("LOCAL_WORLD_SIZE")
    for name, value in sorted(os.environ.items()):
        values, harm, level = _HARMFUL.get(name, (None, "", Level.OK))
        meant = all_here and name.endswith("_SOCKET_IFNAME")  # as --nproc sets them
        if values and not meant and re.fullmatch(values, value, re.IGNORECASE):
            advice = "Unset it" if level is Level.PROBLEM else "Unset it, unless that is meant"
            yield Finding("environment", f"{name}={value} {harm}", level, advice)
        elif name.startswith(_SHOWN):
            harmless.append(f"{name}={value}")
    if harmless:
        yield Finding("environment", " ".join(harmless))
