"""Memory that all ranks of a node can reach.

It lies outside PyTorch's allocator, whose expandable segments cannot be shared.
"""

import mmap
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overlap.cuda import driver
from overlap.distributed.group import Group
from overlap.errors import DeviceError

_REGISTER_PORTABLE_AND_MAPPED = 1 | 2
_IPC_ENABLE_PEER_ACCESS = 1


class SharedMemory(ABC):
    """A block for each rank, mapped by all of them. Making it is a collective call."""

    kind: str

    def __init__(self, group: Group, device: torch.device, size: int) -> None:
        self._device = device
        #: Each rank's block, as bytes.
        self.blocks: list[Tensor] = []
        try:
            purpose = f"allocate {size / 2**20:.0f} MiB of {self.kind}"
            name = group.attempt(lambda: self._allocate(size), purpose)
            owners = group.gather((os.getpid(), name, size), "share its buffers")
            group.attempt(
                lambda: self.blocks.extend(self._map(*owner) for owner in owners),
                f"map the other ranks' {self.kind}",
            )
        except BaseException:
            self.unmap()
            self.free()
            raise

    @abstractmethod
    def _allocate(self, size: int) -> Any:
        """Make this rank's block, and return the name by which others find it."""

    @abstractmethod
    def _map(self, process: int, name: Any, size: int) -> Tensor:
        """Map one rank's block."""

    @abstractmethod
    def unmap(self) -> None:
        """Let go of the blocks. No work that uses them is queued on this rank."""

    @abstractmethod
    def free(self) -> None:
        """Free this rank's block, once the other ranks have unmapped it."""


def available_host_bytes() -> int:
    """What this process could still get, from the machine and from its container."""
    numbers = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    available, group = int(numbers["MemAvailable:"]) * 1024, Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError, KeyError):  # no limit, or no cgroup v2
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        held = int(used["anon"]) + int(used["shmem"])
        available = min(available, int((group / "memory.max").read_text()) - held)
    return available


def _require_host_memory(size: int) -> None:
    if size > (available := available_host_bytes()):
        raise MemoryError(
            f"the node needs {size / 2**20:.0f} MiB and has {available / 2**20:.0f} MiB free"
        )


class HostMemory(SharedMemory):
    """Anonymous files, pinned for the GPU.

    They have no name, so they vanish with the job however it ends, and the size of `/dev/shm`
    does not limit them.
    """

    kind = "shared host memory"

    def __init__(self, group: Group, device: torch.device, size: int) -> None:
        self._file: int | None = None
        self._pinned: list[Tensor] = []
        size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        # The kernel answers a lack of memory by ending a process, so it must not come to that.
        needed = sum(group.gather(size, "size its buffers"))
        group.attempt(lambda: _require_host_memory(needed), "allocate shared host memory")
        super().__init__(group, device, size)

    def _allocate(self, size: int) -> int:
        self._file = os.memfd_create("overlap")
        # Takes the pages now, so that touching them later cannot be a SIGBUS.
        os.posix_fallocate(self._file, 0, size)
        return self._file

    def _map(self, process: int, name: int, size: int) -> Tensor:
        with open(f"/proc/{process}/fd/{name}", "r+b") as file:
            mapping = mmap.mmap(file.fileno(), size)
        mapping.madvise(mmap.MADV_DONTFORK)
        block = torch.frombuffer(mapping, dtype=torch.uint8)
        if self._device.type == "cuda":
            start = block.data_ptr()
            driver.call("cuMemHostRegister", start, size, _REGISTER_PORTABLE_AND_MAPPED)
            self._pinned.append(block)
            if int(driver.call("cuMemHostGetDevicePointer", start, 0)) != start:
                raise DeviceError("this GPU cannot use host addresses")
        return block

    def unmap(self) -> None:
        while self._pinned:
            driver.call("cuMemHostUnregister", self._pinned[-1].data_ptr())
            self._pinned.pop()
        self.blocks.clear()

    def free(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


class DeviceMemory(SharedMemory):
    """GPU memory, shared through CUDA IPC."""

    kind = "GPU memory"

    def __init__(self, group: Group, device: torch.device, size: int) -> None:
        self._own: int | None = None
        self._opened: list[int] = []
        super().__init__(group, device, size)

    def _allocate(self, size: int) -> tuple[int, bytes]:
        try:
            self._own = int(driver.call("cuMemAlloc", size))
        except DeviceError:
            torch.cuda.empty_cache()
            if size > (free := torch.cuda.mem_get_info(self._device)[0]):
                raise MemoryError(f"its GPU has {free / 2**20:.0f} MiB free") from None
            self._own = int(driver.call("cuMemAlloc", size))
        return self._own, driver.to_bytes(driver.call("cuIpcGetMemHandle", self._own), 64)

    def _map(self, process: int, name: tuple[int, bytes], size: int) -> Tensor:
        start, exported = name
        if process != os.getpid():
            handle = driver.from_bytes("CUipcMemHandle", exported)
            start = int(driver.call("cuIpcOpenMemHandle", handle, _IPC_ENABLE_PEER_ACCESS))
            self._opened.append(start)
        # Naming our own device keeps PyTorch from touching the owner's, which it may not see.
        cupy = driver.require("cupy")
        with cupy.cuda.Device(self._device.index):
            memory = cupy.cuda.UnownedMemory(start, size, None, self._device.index)
            array = cupy.ndarray((size,), "uint8", cupy.cuda.MemoryPointer(memory, 0))
            return torch.from_dlpack(array)

    def unmap(self) -> None:
        self.blocks.clear()
        while self._opened:
            driver.call("cuIpcCloseMemHandle", self._opened.pop())

    def free(self) -> None:
        if self._own is not None:
            driver.call("cuMemFree", self._own)
            self._own = None
