"""The operations that take no SM: copies by the copy engines, and signals written by a stream."""

from ctypes import c_size_t, c_uint32, c_void_p

import numpy as np

from overlap.a2a.ops.base import LEVEL, QUEUED, WRITTEN
from overlap.a2a.rows import Buffers, Format, Rows
from overlap.a2a.runs import Run
from overlap.cuda import driver


def carry(
    stream: c_void_p,
    row: Format,
    here: Rows,
    there: Buffers,
    runs: list[list[Run]],
    piece: int,
    outward: bool,
) -> None:
    """See `Ops.carry`."""
    copy = driver.library().cuMemcpyAsync
    sizes = (
        row.x_bytes,
        4 * row.top_k * row.ids,
        row.weight_dtype.itemsize * row.top_k * row.weights,
    )
    for tensor, blocks, size in zip((here.x, here.ids, here.weights), there, sizes, strict=True):
        if not size:
            continue
        assert tensor is not None and blocks is not None
        start = tensor.data_ptr()
        for run in runs[piece]:
            near = c_void_p(start + run.here * size)
            far = c_void_p(blocks.addresses[run.rank] + run.there * size)
            ends = (far, near) if outward else (near, far)
            driver.check(copy(*ends, c_size_t(run.rows * size), stream), "cuMemcpyAsync")


def write_signal(stream: c_void_p, words: np.ndarray, level: int) -> None:
    """By default a stream's write is preceded by a fence at system scope, as a release is."""
    write, start = driver.library().cuStreamWriteValue32_v2, words.ctypes.data
    words[QUEUED] = count = (int(words[QUEUED]) + 1) % 2**32
    for word, value in ((WRITTEN, count), (LEVEL, level)):
        status = write(stream, c_void_p(start + 4 * word), c_uint32(value), 0)
        driver.check(status, "cuStreamWriteValue32")
