"""Memory that all ranks of a node can reach.

It lies outside PyTorch's allocator, whose expandable segments cannot be shared.
"""

import mmap
import os
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.peers import Peers
from overlap.a2a.rows import Blocks
from overlap.cuda import driver, pci
from overlap.distributed.group import Group
from overlap.errors import DeviceError

_REGISTER_PORTABLE_AND_MAPPED = 1 | 2
_IPC_ENABLE_PEER_ACCESS = 1
_CACHE_LINE, _GPU_PAGE = 64, 2**21
_fencing = threading.Lock()


def fence() -> None:
    """Order this thread's accesses to shared memory before it with those after it.

    Python has no fence. But no CPU moves an access across the release of one lock and the taking of
    the next: aarch64, which reorders freely otherwise, keeps those two in order.
    """
    with _fencing:
        pass
    with _fencing:
        pass


class SharedMemory(ABC):
    """A block for each rank, mapped by all of them. Making it is a collective call."""

    kind: str
    #: Whether the other ranks can go on using a block that its own has freed.
    outlives_its_owner: bool
    #: This rank's block, as bytes.
    own: Tensor

    def __init__(self, group: Group, device: torch.device, size: int) -> None:
        self._device, self.size = device, size
        #: Where each rank's block is. If it is host memory, also as a tensor.
        self._addresses: list[int] = []
        self.tensors: list[Tensor] = []
        # The blocks outlive a call, and inference tensors could not be written in a training step.
        with driver.allocating(device), torch.inference_mode(False):
            try:
                purpose = f"allocate {size / 2**20:.0f} MiB of {self.kind}"
                name = group.attempt(lambda: self._allocate(size), purpose)
                owners = group.gather((os.getpid(), name, size), "share its buffers")
                group.attempt(
                    lambda: self._addresses.extend(self._map(*owner) for owner in owners),
                    f"map the other ranks' {self.kind}",
                )
            except BaseException:
                self.unmap()
                self.free()
                raise

    def blocks(self, peers: Peers) -> Blocks:
        """Every rank's."""
        return Blocks(peers.each(self._addresses), peers.each(self.tensors))

    @abstractmethod
    def _allocate(self, size: int) -> Any:
        """Make this rank's block, and return the name by which others find it."""

    @abstractmethod
    def _map(self, process: int, name: Any, size: int) -> int:
        """Map one rank's block, and return its address."""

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
    outlives_its_owner = True

    def __init__(self, group: Group, device: torch.device, size: int) -> None:
        self._file: int | None = None
        self._pinned: list[Tensor] = []
        size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        # The kernel answers a lack of memory by ending a process, so it must not come to that.
        needed = sum(group.gather(size, "size its buffers"))
        group.attempt(lambda: _require_host_memory(needed), "allocate shared host memory")
        super().__init__(group, device, size)
        self.own = self.tensors[group.rank]

    def _allocate(self, size: int) -> int:
        self._file = os.memfd_create("overlap")
        # Takes the pages now, so that touching them later cannot be a SIGBUS.
        with pci.near(self._device):
            os.posix_fallocate(self._file, 0, size)
        return self._file

    def _map(self, process: int, name: int, size: int) -> int:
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
        self.tensors.append(block)
        return block.data_ptr()

    def unmap(self) -> None:
        with driver.context(self._device):
            while self._pinned:
                driver.call("cuMemHostUnregister", self._pinned[-1].data_ptr())
                self._pinned.pop()
        self.tensors.clear()
        vars(self).pop("own", None)

    def free(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


class _Bytes:
    """GPU memory, in the form in which PyTorch takes it in without a copy."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 2,
        }


def as_tensor(address: int, size: int, device: torch.device) -> Tensor:
    """Bytes of GPU memory that PyTorch has not allocated."""
    return torch.as_tensor(_Bytes(address, size), device=device)


class DeviceMemory(SharedMemory):
    """GPU memory, shared through CUDA IPC."""

    kind = "GPU memory"
    outlives_its_owner = False

    def __init__(self, group: Group, device: torch.device, size: int) -> None:
        self._own: int | None = None
        self._opened: list[int] = []
        super().__init__(group, device, -(-size // _GPU_PAGE) * _GPU_PAGE)
        with torch.inference_mode(False):
            self.own = as_tensor(self._addresses[group.rank], self.size, device)

    def _allocate(self, size: int) -> tuple[int, bytes]:
        try:
            self._own = int(driver.call("cuMemAlloc", size))
        except DeviceError:
            torch.cuda.empty_cache()
            if size > (free := torch.cuda.mem_get_info(self._device)[0]):
                raise MemoryError(f"its GPU has {free / 2**20:.0f} MiB free") from None
            self._own = int(driver.call("cuMemAlloc", size))
        return self._own, driver.to_bytes(driver.call("cuIpcGetMemHandle", self._own), 64)

    def _map(self, process: int, name: tuple[int, bytes], size: int) -> int:
        start, exported = name
        if process != os.getpid():
            handle = driver.from_bytes("CUipcMemHandle", exported)
            start = int(driver.call("cuIpcOpenMemHandle", handle, _IPC_ENABLE_PEER_ACCESS))
            self._opened.append(start)
        return start

    def unmap(self) -> None:
        with driver.context(self._device):
            while self._opened:
                driver.call("cuIpcCloseMemHandle", self._opened.pop())

    def free(self) -> None:
        if self._own is not None:
            with driver.context(self._device):
                driver.call("cuMemFree", self._own)
            self._own = None


def on_device(group: Group, device: torch.device, size: int) -> SharedMemory:
    """In the memory of the ranks' GPUs. Ranks on a CPU share the host's."""
    return (DeviceMemory if device.type == "cuda" else HostMemory)(group, device, size)


def shared_arrays(
    group: Group, device: torch.device, *arrays: tuple[Any, tuple[int, ...]]
) -> tuple[HostMemory, list[np.ndarray]]:
    """Zeros that all ranks can reach: for each dtype and shape, an array with one for each rank."""
    sizes = [group.size * np.dtype(dtype).itemsize * int(np.prod(shape)) for dtype, shape in arrays]
    starts = np.cumsum([0, *(size + -size % _CACHE_LINE for size in sizes)]).tolist()
    memory = HostMemory(group, device, starts[-1] if group.rank == 0 else 1)
    block = memory.tensors[0].numpy()
    return memory, [
        block[start : start + size].view(dtype).reshape(group.size, *shape)
        for start, size, (dtype, shape) in zip(starts, sizes, arrays, strict=False)
    ]
