"""Rows into the FP8 format and out of it, by `convert.cu` or by its reference."""

import ctypes
import functools
from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from overlap import fp8
from overlap.cuda import ELEMENTS, Source, Stream, address, driver, launch

#: `kThreads`, and the tiles that a block takes at once.
_THREADS, _BLOCK_TILES = 1024, 256


class _Args(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("plain", "packed")),
        *((name, c_int) for name in ("rows", "hidden", "packed_bytes")),
        ("most", c_float),
    )


@functools.cache
def convert_source(pack: bool, dtype: torch.dtype) -> Source:
    """The variant of `convert.cu`."""
    defines = (("PACK", int(pack)), ("ELEMENT", ELEMENTS[dtype]))
    return Source("experts/convert.cu", "convert", _Args, defines)


def has_fp8(architecture: str) -> bool:
    """Whether such a GPU has the instructions that convert E4M3."""
    return int(architecture.removeprefix("sm_").rstrip("a")) >= 89


def convert(stream: Stream, source: Tensor, target: Tensor, kernels: str = "auto") -> None:
    """Fill `target` from `source`. One of them is packed; both are contiguous and aligned."""
    pack = target.dtype == fp8.PACKED
    plain, packed = (source, target) if pack else (target, source)
    rows, hidden = plain.shape
    if not (
        plain.is_cuda
        and kernels != "torch"
        and has_fp8(driver.architecture(plain.device))
        and plain.itemsize == 2
        and hidden % 8 == 0
    ):
        with stream.use():
            target.copy_(fp8.pack(source) if pack else fp8.unpack(source, hidden, target.dtype))
    elif rows:
        most = torch.finfo(plain.dtype).max
        arguments = _Args(address(plain), address(packed), rows, hidden, packed.shape[1], most)
        blocks = -(-plain.numel() // (fp8.TILE * _BLOCK_TILES))
        # A lane may be only a cap on its grids. Otherwise any SM that is free takes the next block.
        if stream.sms < driver.sm_count(plain.device):
            blocks = min(blocks, stream.sms)
        kernel = convert_source(pack, plain.dtype)
        launch(kernel, arguments, stream, blocks=blocks, threads=_THREADS)
