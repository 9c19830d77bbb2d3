"""The six products of `fused/passes.py`, as two persistent Triton kernels.

The tiles of all experts are numbered in one sequence, and block b takes every tile whose number is
b modulo the grid. No block waits for another, and one block makes a whole sum in a fixed order.
So the results have the same bits on any number of SMs.

`V` is a `Variant`, and the other parameters are described in `kernels.py`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import smid

from overlap.experts.portable.epilogues import (
    PLAIN_SLICE,
    columns_of,
    write_activation,
    write_gate_grad,
    write_plain,
)

#: Tiles go down so many rows before they go right, so that neighbours find their operands in L2.
_BAND = constexpr(8)


@triton.jit
def _mark_sm(visited: tensor) -> None:
    if visited.to(tl.int64) != 0:
        tl.store(visited + smid(), 1)


@triton.jit
def _zeros(ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _position(tile: tensor, down: tensor, across: tensor) -> tuple[tensor, tensor]:
    """A tile's row and column among one expert's tiles."""
    top, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = tl.minimum(_BAND, down - top)
    return top + within % height, within // height


@triton.jit
def _gathered(own: tensor, received: tensor, tokens: tensor, rows: tensor, width: tensor) -> tensor:
    """Where rows start, by the numbers of `chunk.cuh`."""
    is_own = rows < tokens
    index = tl.where(is_own, rows, rows - tokens).to(tl.int64)
    return tl.multiple_of(tl.where(is_own, own, received) + index * width, 16)


@triton.jit
def _within(columns: tensor, width: tensor) -> tensor:
    """The first eight stand in for columns that do not exist, which spares the loops a mask."""
    existing = tl.where(columns < width, columns, columns % 8)
    return tl.max_contiguous(tl.multiple_of(existing, 8), 8)


@triton.jit
def _outputs(first: tensor, n: tensor, V: constexpr) -> tensor:
    """The columns of B that make a tile.

    A tile of Up has both the gate's and the up columns for its columns of the activation.
    """
    across = tl.arange(0, V.columns)
    if V.product == "Up" and V.interleaved:
        columns = _within(2 * first + across, 2 * n)
    elif V.product == "Up" and V.gated:
        columns = _within(first + across % (V.columns // 2), n) + across // (V.columns // 2) * n
    else:
        columns = _within(first + across, n)
    return columns


@triton.jit
def _multiply(
    rows: tensor, matrix: tensor, columns: tensor, width: tensor, k: tensor, V: constexpr
) -> tensor:
    """The rows that start at `rows`, times some of the `width` columns of a matrix."""
    along = tl.arange(0, V.step)
    a = rows[:, None] + along[None, :]
    if V.b_along_k:
        b = matrix + (columns[None, :] * k + along[:, None])
    else:
        b = matrix + (along[:, None] * width + columns[None, :])
    sums = _zeros(V.rows, V.columns)
    for done in range(0, k, V.step):
        left = along < k - done
        skipped = done if V.b_along_k else done * width
        from_a = tl.load(a + done, left[None, :], 0.0)
        sums = tl.dot(from_a, tl.load(b + skipped, left[:, None], 0.0), sums)
    return sums


@triton.jit
def by_matrices(
    visited: tensor,
    a: tensor,
    own: tensor,
    received: tensor,
    b: tensor,
    bias: tensor,
    out: tensor,
    preactivation: tensor,
    activation: tensor,
    row_of: tensor,
    offsets: tensor,
    weight_of: tensor,
    dots: tensor,
    experts: tensor,
    tokens: tensor,
    n: tensor,
    k: tensor,
    out_of_chunk: tensor,
    VARIANT: constexpr,
) -> None:
    """Up, Down, GateGrad or InputGrad: a chunk's picks times their experts' matrices."""
    V: constexpr = VARIANT
    OUTPUTS: constexpr = V.outputs if V.product == "Up" else 1
    _mark_sm(visited)
    across, width = tl.cdiv(n, V.columns // OUTPUTS), OUTPUTS * n
    origin = tl.load(offsets - V.before) * out_of_chunk
    tile = tl.program_id(0)  # counted from the current expert's first
    for expert in range(experts):
        begin, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
        down = tl.cdiv(end - begin, V.rows)
        while tile < down * across:
            row, column = _position(tile, down, across)
            first = column * (V.columns // OUTPUTS)
            picks = begin + row * V.rows + tl.arange(0, V.rows)
            # The expert's last pick stands in for those that it does not have.
            read = tl.minimum(picks, end - 1)
            if V.product == "Up" or V.product == "GateGrad":
                rows = _gathered(own, received, tokens, tl.load(row_of + read), k)
            else:
                rows = a + read.to(tl.int64) * k
            columns = _outputs(first, n, V)
            matrix = b + tl.cast(expert, tl.int64) * width * k
            sums = _multiply(rows, matrix, columns, width, k, V)

            weight = tl.load(weight_of + read)[:, None]
            if V.biased:
                added = tl.load(bias + expert * width + columns).to(tl.float32)
                sums += added[None, :] if V.product == "Up" else added[None, :] * weight
            rounded = sums.to(out.dtype.element_ty)
            places, real = picks.to(tl.int64)[:, None], (picks < end)[:, None]
            if V.product == "Up":
                write_activation(rounded, out, activation, weight, places, real, first, n, V)
            elif V.product == "GateGrad":
                write_gate_grad(
                    rounded, out, preactivation, activation, dots, weight, places, real, first, n, V
                )
            else:
                write_plain(rounded, out, places - origin, real, first, n)
            tile += tl.num_programs(0)
        tile -= down * across


@triton.jit
def _write_weight_grad(
    tile: tensor,
    out: tensor,
    rows: tensor,
    first: tensor,
    m: tensor,
    n: tensor,
    adds: tensor,
    V: constexpr,
) -> None:
    """The tile has been rounded, so a sum has the bits that autograd's would have."""
    for at in tl.static_range(0, tile.shape[1], PLAIN_SLICE):
        columns = first + at + tl.arange(0, PLAIN_SLICE)[None, :]
        to = out + (columns * m + rows if V.product == "UpGrad" else rows * n + columns)
        inside, part = (rows < m) & (columns < n), columns_of(tile, at, PLAIN_SLICE)
        if adds:
            part = (part.to(tl.float32) + tl.load(to, inside).to(tl.float32)).to(tile.dtype)
        tl.store(to, part, inside)


@triton.jit
def _numbers(row_of: tensor, picks: tensor, end: tensor) -> tensor:
    return tl.load(row_of + picks, picks < end, 0)


@triton.jit
def over_picks(
    visited: tensor,
    own: tensor,
    received: tensor,
    b: tensor,
    out: tensor,
    row_of: tensor,
    offsets: tensor,
    experts: tensor,
    chunks: tensor,
    tokens: tensor,
    m: tensor,
    n: tensor,
    adds: tensor,
    scale: tensor,
    VARIANT: constexpr,
) -> None:
    """DownGrad, [E, m, n], or UpGrad, [E, n, m]: gathered rows of m, transposed, times `b`."""
    V: constexpr = VARIANT
    _mark_sm(visited)
    down, across, along = tl.cdiv(m, V.rows), tl.cdiv(n, V.columns), tl.arange(0, V.step)
    for tile in range(tl.program_id(0), experts * down * across, tl.num_programs(0)):
        expert = tile // (down * across)
        row, column = _position(tile % (down * across), down, across)
        rows, first_column = row * V.rows + tl.arange(0, V.rows), column * V.columns
        in_a = _within(rows, m)[:, None]
        in_b = along[:, None] * n + _within(first_column + tl.arange(0, V.columns), n)[None, :]
        sums = _zeros(V.rows, V.columns)
        for chunk in range(chunks):
            bounds = offsets + chunk * (experts + (V.beside + 1)) + expert
            begin, end = tl.load(bounds), tl.load(bounds + 1)
            # Row numbers are read two steps early. Triton would give those of this step half of
            # the stages, and wait for those of the next with the tensor cores idle.
            starts = _gathered(own, received, tokens, _numbers(row_of, begin + along, end), m)
            numbers = _numbers(row_of, begin + V.step + along, end)
            for first in range(begin, end, V.step):
                real = along < end - first
                left = tl.load(starts[None, :] + in_a, real[None, :], 0.0)
                right = b + tl.cast(first, tl.int64) * n + in_b
                sums = tl.dot(left, tl.load(right, real[:, None], 0.0), sums)
                starts = _gathered(own, received, tokens, numbers, m)
                numbers = _numbers(row_of, first + 2 * V.step + along, end)
        rounded = (sums * scale).to(out.dtype.element_ty)
        matrix = out + tl.cast(expert, tl.int64) * m * n
        _write_weight_grad(rounded, matrix, rows[:, None], first_column, m, n, adds, V)
