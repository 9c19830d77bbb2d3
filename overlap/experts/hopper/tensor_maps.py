"""Describes tensors to the TMA, in the boxes of `problem.cuh`."""

import ctypes
import functools

from torch import Tensor

from overlap.cuda import driver

BOX = 64
TensorMap = ctypes.c_uint8 * 128


# A map is a pure function of these numbers, so a cached one cannot go stale when a tensor moves.
@functools.lru_cache(maxsize=1024)
def _encode(start: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> ctypes.Array:
    api = driver.api()
    encoded = driver.call(
        "cuTensorMapEncodeTiled",
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        start,
        [api.cuuint64_t(size) for size in sizes],
        [api.cuuint64_t(stride) for stride in strides],
        [api.cuuint32_t(size) for size in (BOX, BOX, 1)],
        [api.cuuint32_t(1)] * 3,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return TensorMap.from_buffer_copy(driver.to_bytes(encoded, ctypes.sizeof(TensorMap)))


def matrices(tensor: Tensor) -> ctypes.Array:
    """A stack of matrices, or a single one. What lies past a matrix's edges reads as zero."""
    count, rows, columns = (1, *tensor.shape)[-3:]
    columns = columns * tensor.itemsize // 2
    return _encode(tensor.data_ptr(), (columns, rows, count), (2 * columns, 2 * columns * rows))


def windows(tensor: Tensor) -> ctypes.Array:
    """Every run of `BOX` rows of a matrix, as a stack whose members overlap.

    The matrix starts with `BOX` spare rows, which are never read. Not counting those, window z ends
    just before row z. So a box can end at any row, with zeros after it.
    """
    rows, columns = tensor.shape
    return _encode(tensor.data_ptr(), (columns, BOX, rows - BOX + 1), (2 * columns, 2 * columns))
