"""The FP8 format: E4M3 values, with a power-of-two scale for each tile of 128.

A scale is the smallest that brings its tile within E4M3's 448, and is stored as one byte: its
exponent as fp32 biases it, at least 1. A tile with an inf or a NaN becomes NaN throughout, with
the exponent 255, so that an overflow is never clipped out of a loss scaler's sight.

A **packed** row is its values, then its exponents, then zeros up to `packed_width`. To a
transport it is a row like any other. These functions are the references of `experts/convert.cu`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 128
#: The dtype of packed rows. No other rows have it.
PACKED = torch.int8

#: Over PCIe, rows that straddle cache lines lose a fifth of the rate. Short rows only fill sectors.
_LINE_BYTES, _SECTOR_BYTES, _LONG_ROW = 128, 32, 1024
_INFINITY, _NAN_VALUE, _NAN_EXPONENT = 0x7F800000, 0x7F, 0xFF


class Quantized(NamedTuple):
    """A matrix or a stack of them, in tiles that are 128 wide and 1 or 128 high."""

    values: Tensor  # float8_e4m3fn
    exponents: Tensor  # uint8


def _tiles(size: int) -> int:
    return -(-size // TILE)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


def _cut(matrix: Tensor, height: int) -> Tensor:
    """[tiles down, height, tiles across, 128] in fp32, with zeros past the edges."""
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % TILE, 0, -rows % height))
    return padded.reshape(len(padded) // height, height, _tiles(columns), TILE)


def _join(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]


def quantize(matrix: Tensor, height: int = 1) -> Quantized:
    """In tiles of `height` x 128."""
    tiles = _cut(matrix, height)
    # As integers, magnitudes keep their order, and NaN lies above infinity.
    largest = (tiles.view(torch.int32) & 0x7FFFFFFF).amax((1, 3), keepdim=True)
    broken = largest >= _INFINITY
    # 448 is 1.75 x 2^8. The addition carries into the exponent if the mantissa is above 1.75.
    exponents = (((largest.clamp(max=_INFINITY) + 0x1FFFFF) >> 23) - 8).clamp(min=1)
    values = (tiles * _power_of_two(254 - exponents)).to(torch.float8_e4m3fn)
    values = values.view(torch.uint8).masked_fill(broken, _NAN_VALUE)
    return Quantized(
        _join(values, matrix).view(torch.float8_e4m3fn),
        exponents.masked_fill(broken, _NAN_EXPONENT).to(torch.uint8)[:, 0, :, 0],
    )


def expand(quantized: Quantized, dtype: torch.dtype, height: int = 1) -> Tensor:
    """The numbers that it stands for. One that was rounded up past `dtype`'s range stays finite."""
    values, exponents = quantized
    tiles = _cut(values, height) * _power_of_two(exponents)[:, None, :, None]
    most = torch.finfo(dtype).max
    return _join(tiles, values).clamp(-most, most).to(dtype)


def rounded(matrix: Tensor) -> Tensor:
    """What is left of each row after FP8, in its own dtype."""
    return expand(quantize(matrix), matrix.dtype)


def packed_width(hidden: int) -> int:
    """The bytes of a packed row."""
    unit = _LINE_BYTES if hidden >= _LONG_ROW else _SECTOR_BYTES
    return -(-(hidden + _tiles(hidden)) // unit) * unit


def empty_packed(like: Tensor, rows: int, hidden: int) -> Tensor:
    """Room for packed rows, on the device of `like`."""
    return like.new_empty((rows, packed_width(hidden)), dtype=PACKED)


def pack(rows: Tensor) -> Tensor:
    """[rows, hidden] as [rows, `packed_width(hidden)`]."""
    parts = torch.cat([part.view(PACKED) for part in quantize(rows)], 1)
    return F.pad(parts, (0, packed_width(rows.shape[1]) - parts.shape[1]))


def unpack(packed: Tensor, hidden: int, dtype: torch.dtype) -> Tensor:
    """The reverse of `pack`."""
    values, exponents = packed[:, :hidden], packed[:, hidden : hidden + _tiles(hidden)]
    return expand(Quantized(values.view(torch.float8_e4m3fn), exponents.view(torch.uint8)), dtype)
