"""Loads kernels."""

import ctypes
import functools
from typing import NamedTuple

import torch

from overlap.cuda import cache, driver, packages
from overlap.cuda.compiler import Source
from overlap.cuda.stream import Stream
from overlap.cuda.triton_compiler import TritonSource, build_triton
from overlap.errors import DeviceError

#: The element types of `ptx.cuh`.
ELEMENTS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}

_STATIC_SHARED_BYTES = 1
_MAX_DYNAMIC_SHARED_BYTES = 8


class _Status(ctypes.Structure):
    _fields_ = (("visited", ctypes.c_void_p), ("stalled", ctypes.c_void_p))


_stall_flags: dict[torch.device, tuple[int, memoryview]] = {}


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is contiguous and aligned to 16 bytes, else a copy that is.

    The result of an asynchronous collective has no address, and copying it waits for its values.
    """
    address = tensor.data_ptr()
    if tensor.is_contiguous() and address % 16 == 0 and (address or not tensor.numel()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def padded(size: int) -> int:
    """So many bytes, rounded up so that what follows them is aligned as an allocation is."""
    return size + -size % 512


def host_words(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros in host memory that the device's kernels can reach."""
    with torch.inference_mode(False):
        return torch.zeros(count, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


@functools.cache
def load(source: Source, device: torch.device) -> int:
    """The driver's name for a kernel, which is compiled on first use."""
    return _function(cache.cubin(source, driver.architecture(device)), source.entry, device)


class Loaded(NamedTuple):
    """The driver's name for a Triton kernel, and what its compiler has decided of a launch."""

    function: int
    threads: int
    shared_bytes: int


@functools.cache
def load_triton(source: TritonSource, device: torch.device) -> Loaded:
    """It too is compiled on first use."""
    built = build_triton(source, driver.architecture(device))
    return Loaded(_function(built.cubin, source.entry, device), built.threads, built.shared_bytes)


def _function(cubin: bytes, entry: str, device: torch.device) -> int:
    cupy = packages.require("cupy").cuda.driver
    with driver.context(device):
        function = cupy.moduleGetFunction(cupy.moduleLoadData(cubin), entry)
        attributes = driver.api().CUdevice_attribute
        most = attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        limit = driver.call("cuDeviceGetAttribute", most, driver.handle(device))
        spare = limit - cupy.funcGetAttribute(_STATIC_SHARED_BYTES, function)
        cupy.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, spare)
    return function


def status(stream: Stream) -> _Status:
    """The second argument of every kernel on `stream`."""
    if stream.device not in _stall_flags:
        flag = host_words(1, torch.int32, stream.device)
        _stall_flags.setdefault(stream.device, (flag.data_ptr(), flag.numpy().data))
    visited = None if stream.visited is None else stream.visited.data_ptr()
    return _Status(visited, _stall_flags[stream.device][0])


def raise_if_stalled(device: torch.device) -> None:
    """Raise if a kernel on the device has ever given up on one of its own barriers."""
    flag = _stall_flags.get(device)
    if flag is not None and flag[1][0]:
        raise DeviceError(
            f"a kernel on {device} gave up waiting for its own loads, so its results are wrong"
        )
