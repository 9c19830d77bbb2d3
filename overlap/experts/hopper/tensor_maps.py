"""Describes tensors to the TMA, in the boxes of `problem.cuh`."""

from typing import Any

from overlap.cuda import TensorMap

BOX = 64


def matrices(tensor: Any, count: Any, rows: Any, row_bytes: int) -> TensorMap:
    """A stack of matrices. What lies past a matrix's edges reads as zero."""
    sizes = (row_bytes // 2, rows, count)
    return TensorMap(tensor, sizes, (row_bytes, rows * row_bytes), (BOX, BOX, 1))


def windows(tensor: Any, rows: Any, row_bytes: int) -> TensorMap:
    """Every run of `BOX` rows of a matrix, as a stack whose members overlap.

    The matrix starts with `BOX` spare rows, which are never touched, before its `rows`. Not
    counting those, window z ends just before row z. So a box can end at any row. What follows is
    read as zeros, and not written.
    """
    sizes = (row_bytes // 2, BOX, rows + 1)
    return TensorMap(tensor, sizes, (row_bytes, row_bytes), (BOX, BOX, 1))
