"""An NCCL communicator of our own, with the windows and the handle that its device API needs."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch

from overlap.a2a.memory import as_tensor
from overlap.a2a.puts.port import Window
from overlap.cuda import driver, packages
from overlap.cuda.nvcc import Toolkit, host_library
from overlap.distributed import Group
from overlap.distributed.rendezvous import START_UP_SECONDS
from overlap.errors import DeviceError

LAYOUTS = "a2a/puts/layouts.cpp"
_CLOSING_SECONDS = 10.0
_NO_GIN = (
    "NCCL cannot send from kernels on this network. That needs GPUDirect RDMA on all nodes; "
    "NCCL_DEBUG=INFO says what is missing"
)


def _version_name(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


class Communicator:
    """Among the ranks of a rail. Making it involves no other rank, and `connect` does."""

    def __init__(self, rail: Group, device: torch.device, toolkit: Toolkit) -> None:
        self._rail, self._device, self._layouts = rail, device, host_library(LAYOUTS, toolkit)
        path = packages.require("cuda.pathfinder").load_nvidia_dynamic_lib("nccl").abs_path
        self._nccl, version = ctypes.CDLL(path), ctypes.c_int()
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._nccl.ncclGetLastError.restype = ctypes.c_char_p
        self._nccl.ncclGetVersion(byref(version))
        if version.value != (headers := self._layouts.header_version()):
            raise DeviceError(
                f"torch has loaded NCCL {_version_name(version.value)}, but the headers in "
                f"{toolkit.nccl_headers} are those of {_version_name(headers)}"
            )
        self._comm = c_void_p()
        self._handle: Any = None
        #: The handle of each window, by its address.
        self._windows: dict[int, c_void_p] = {}
        #: Whether a call has never returned. Nothing of NCCL's can be freed then.
        self._stuck = False

    def _status_of(self, name: str, arguments: Any, given_up: Callable[[], object]) -> int | None:
        """NCCL waits for the other ranks with no deadline, so it gets a thread of its own."""
        status = list[int]()

        def call() -> None:
            with driver.context(self._device):
                status.append(getattr(self._nccl, name)(*arguments))

        thread = threading.Thread(target=call, name="overlap-nccl", daemon=True)
        thread.start()
        while thread.is_alive() and not given_up():
            thread.join(self._rail.health.period)
        self._stuck |= not status
        return next(iter(status), None)

    def _call(self, name: str, *arguments: Any) -> None:
        health = self._rail.health
        end = time.monotonic() + health.timeout + START_UP_SECONDS
        status = self._status_of(name, arguments, lambda: health.failure or time.monotonic() > end)
        if status is None:
            health.blame("connect", self._rail.others, f"{name} did not return")
            health.raise_if_failed()
        if status:
            words = (self._nccl.ncclGetErrorString(status), self._nccl.ncclGetLastError(None))
            raise DeviceError(f"{name} failed: {b'. '.join(words).decode(errors='replace')}")

    def _unique_id(self) -> ctypes.Structure:
        """The first rank's. NCCL takes it by value."""
        fields = (("bytes", ctypes.c_uint8 * self._layouts.unique_id_bytes()),)
        kind: Any = type("UniqueId", (ctypes.Structure,), {"_fields_": fields})
        made = kind()

        def make() -> None:
            if self._rail.rank == 0:
                self._call("ncclGetUniqueId", byref(made))

        self._rail.attempt(make, "start NCCL")
        return kind.from_buffer_copy(self._rail.gather(bytes(made), "connect")[0])

    def connect(self, signals: int, counters: int) -> torch.Tensor:
        """Returns what kernels know the communicator by, as bytes on the device."""
        rail, layouts = self._rail, self._layouts
        self._call("ncclCommInitRank", byref(self._comm), rail.size, self._unique_id(), rail.rank)
        needs = ctypes.create_string_buffer(layouts.requirements_bytes())
        self._handle = handle = ctypes.create_string_buffer(layouts.device_comm_bytes())
        query = getattr(self._nccl, "ncclCommQueryProperties", None)  # from 2.29 on
        with driver.context(self._device):
            layouts.require(needs, signals, counters, query, self._comm)
        try:
            self._call("ncclDevCommCreate", self._comm, needs, handle)
        except DeviceError as error:
            self._handle = None
            raise DeviceError(f"{_NO_GIN} ({error})") from error
        return torch.frombuffer(handle, dtype=torch.uint8).to(self._device)

    def window(self, size: int) -> Window:
        """Memory that the rail's other ranks can write. It is a collective call."""
        start, handle, length = c_void_p(), c_void_p(), c_size_t(size)

        def allocate() -> int:
            if size > torch.cuda.mem_get_info(self._device)[0]:
                torch.cuda.empty_cache()
            self._call("ncclMemAlloc", byref(start), length)
            assert start.value is not None
            self._windows[start.value] = handle
            return start.value

        def register() -> None:
            self._call("ncclCommWindowRegister", self._comm, start, length, byref(handle), 0)
            if not handle:
                raise DeviceError(_NO_GIN)

        purpose = f"allocate {size / 2**20:.0f} MiB for the rows between nodes"
        address = self._rail.attempt(allocate, purpose)
        self._rail.attempt(register, "open its memory to the other nodes")
        return Window(as_tensor(address, size, self._device), handle.value or 0)

    def _freeing(self, address: int) -> list[tuple[Any, ...]]:
        handle = self._windows.pop(address)
        return [
            ("ncclCommWindowDeregister", self._comm, handle),
            ("ncclMemFree", c_void_p(address)),
        ]

    def free(self, window: Window) -> None:
        """The reverse, once no rank uses it."""
        for call in self._freeing(window.bytes.data_ptr()):
            self._call(*call)

    def close(self) -> None:
        """Needs no other rank to take part. What NCCL does not free in time stays."""
        calls = [call for address in list(self._windows) for call in self._freeing(address)]
        calls += [("ncclDevCommDestroy", self._comm, self._handle)] * bool(self._handle)
        calls += [("ncclCommAbort", self._comm)] * bool(self._comm)
        self._comm, self._handle, end = c_void_p(), None, time.monotonic() + _CLOSING_SECONDS
        with suppress(RuntimeError):  # no thread starts while Python exits
            for name, *arguments in calls:
                if not self._stuck:
                    self._status_of(name, arguments, lambda: time.monotonic() > end)
