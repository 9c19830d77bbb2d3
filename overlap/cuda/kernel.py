"""Loads kernels and launches them through CuPy."""

import ctypes
import functools

import torch

from overlap.cuda import cache, driver
from overlap.cuda.compiler import Source
from overlap.cuda.stream import Stream
from overlap.errors import DeviceError

#: The element types of `ptx.cuh`.
ELEMENTS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}

_STATIC_SHARED_BYTES = 1
_MAX_DYNAMIC_SHARED_BYTES = 8


class _Status(ctypes.Structure):
    _fields_ = (("visited", ctypes.c_void_p), ("stalled", ctypes.c_void_p))


_stall_flags: dict[torch.device, torch.Tensor] = {}


def address(tensor: torch.Tensor | None) -> int:
    """A tensor as a kernel argument."""
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is contiguous and aligned to 16 bytes, else a copy that is."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.cache
def _load(source: Source, device: torch.device) -> int:
    cupy = driver.require("cupy").cuda.driver
    if device not in _stall_flags:
        _stall_flags[device] = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
    module = cupy.moduleLoadData(cache.cubin(source, driver.architecture(device)))
    function = cupy.moduleGetFunction(module, source.entry)
    most = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    limit = driver.call("cuDeviceGetAttribute", most, driver.handle(device))
    spare = limit - cupy.funcGetAttribute(_STATIC_SHARED_BYTES, function)
    cupy.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, spare)
    return function


def launch(
    source: Source,
    arguments: ctypes.Structure,
    stream: Stream,
    *,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
) -> None:
    """Queue a kernel, compiling it on first use. Needs `driver.context` around it."""
    function = _load(source, stream.device)
    status = _Status(address(stream.visited), _stall_flags[stream.device].data_ptr())
    pointers = (ctypes.c_void_p * 2)(ctypes.addressof(arguments), ctypes.addressof(status))
    driver.require("cupy").cuda.driver.launchKernel(
        function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream.handle,
        ctypes.addressof(pointers), 0,
    )  # fmt: skip


def raise_if_stalled(device: torch.device) -> None:
    """Raise if a kernel on the device has ever given up on one of its own barriers."""
    flag = _stall_flags.get(device)
    if flag is not None and flag.item():
        raise DeviceError(
            f"a kernel on {device} gave up waiting for its own loads, so its results are wrong"
        )
