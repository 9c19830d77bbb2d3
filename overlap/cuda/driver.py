"""Checked access to the CUDA driver. Its packages are optional, so they load on first use."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from overlap._torch_private import raw_stream
from overlap.cuda.packages import require
from overlap.errors import DeviceError


def api() -> Any:
    """The driver's bindings, for their types and constants."""
    return require("cuda.bindings.driver")


def call(name: str, *arguments: Any) -> Any:
    """Call a driver function. Returns its one result, or a list if it has none or several."""
    status, *results = getattr(api(), name)(*arguments)
    if status != 0:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def handle(device: torch.device) -> Any:
    """The driver's name for a device."""
    call("cuInit", 0)
    return call("cuDeviceGet", device.index)


@functools.cache
def library() -> Any:
    """The driver itself, for the calls of a launch plan, whose arguments are made only once."""
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, action: str) -> None:
    """Raise unless a call of `library` has succeeded."""
    if status:
        raise DeviceError(f"{action} failed with {api().CUresult(status).name}")


def has_streams(device: torch.device) -> bool:
    """Whether work for the device goes through the driver."""
    return device.type == "cuda"


def current_stream(device: torch.device) -> int:
    """The driver's name for the caller's stream."""
    return raw_stream(device.index)


@functools.cache
def primary_context(device: torch.device) -> ctypes.c_void_p:
    """The context that PyTorch uses."""
    return ctypes.c_void_p(int(call("cuDevicePrimaryCtxRetain", handle(device))))


def push_context(device: torch.device) -> None:
    """Make the GPU's context current. Autograd's threads may have none, or another GPU's."""
    if status := library().cuCtxPushCurrent_v2(primary_context(device)):
        check(status, "cuCtxPushCurrent")


def pop_context() -> None:
    """The reverse of `push_context`."""
    library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@contextmanager
def context(device: torch.device) -> Iterator[None]:
    """Has the device's context current, if it is a GPU."""
    if device.type != "cuda":
        yield
        return
    push_context(device)
    try:
        yield
    finally:
        pop_context()


@contextmanager
def allocating(device: torch.device) -> Iterator[None]:
    """The same, and lets this thread allocate memory while a CUDA graph is being captured."""
    if device.type != "cuda":
        yield
        return
    with context(device):
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = ctypes.c_int(int(relaxed))
        library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            yield
        finally:
            library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@functools.cache
def sm_count(device: torch.device) -> int:
    """How many SMs the device has; 0 for a CPU."""
    if device.type != "cuda":
        return 0
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """The major and the minor number of a GPU's kind."""
    return torch.cuda.get_device_capability(device)


@functools.cache
def architecture(device: torch.device) -> str:
    """The compiler's name for the device, with Hopper's own instructions switched on."""
    major, minor = capability(device)
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def sm_version(architecture: str) -> int:
    """The number in an architecture's name, such as 90 for `sm_90a`."""
    return int(architecture.removeprefix("sm_").rstrip("a"))


def to_bytes(opaque: Any, size: int) -> bytes:
    """The content of one of the driver's opaque structs."""
    return ctypes.string_at(opaque.getPtr(), size)


def from_bytes(kind: str, content: bytes) -> Any:
    """The reverse of `to_bytes`."""
    opaque = getattr(api(), kind)()
    ctypes.memmove(opaque.getPtr(), content, len(content))
    return opaque
