"""What becomes of a finished tile of picks. `V` is a `Variant`.

`picks` and `real` are columns, with each row's pick and whether the expert has that pick. A tile
has been rounded to 16 bits, and is written in slices, so that the work on it fits into registers.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from overlap.experts.fused.passes import DOT_COLUMNS
from overlap.experts.portable.formulas import activate, differentiate

_DOT_COLUMNS = constexpr(DOT_COLUMNS)
#: The columns of a slice that needs no arithmetic.
PLAIN_SLICE = constexpr(128)


@triton.jit
def _halves(tile: tensor) -> tuple[tensor, tensor]:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def columns_of(tile: tensor, FIRST: constexpr, COUNT: constexpr) -> tensor:
    """`tile[:, FIRST : FIRST + COUNT]`, which Triton cannot index, by halving it."""
    HALF: constexpr = tile.shape[1] // 2
    if tile.shape[1] == COUNT:
        part = tile
    elif FIRST < HALF:
        part = columns_of(_halves(tile)[0], FIRST, COUNT)
    else:
        part = columns_of(_halves(tile)[1], FIRST - HALF, COUNT)
    return part


@triton.jit
def write_plain(
    tile: tensor, out: tensor, places: tensor, real: tensor, first: tensor, n: tensor
) -> None:
    """Down and InputGrad."""
    for at in tl.static_range(0, tile.shape[1], PLAIN_SLICE):
        columns = first + at + tl.arange(0, PLAIN_SLICE)[None, :]
        part = columns_of(tile, at, PLAIN_SLICE)
        tl.store(out + places * n + columns, part, real & (columns < n))


@triton.jit
def write_activation(
    tile: tensor,
    preactivation: tensor,
    activation: tensor,
    weight: tensor,
    picks: tensor,
    real: tensor,
    first: tensor,
    n: tensor,
    V: constexpr,
) -> None:
    """Up. The pre-activation that it keeps is never interleaved."""
    SLICE: constexpr = V.slice
    if not V.gated:
        gates, ups = tile, tile
    elif V.interleaved:
        gates, ups = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
    else:
        gates, ups = _halves(tile)
    for at in tl.static_range(0, gates.shape[1], SLICE):
        columns = first + at + tl.arange(0, SLICE)[None, :]
        inside = real & (columns < n)
        gate, up = columns_of(gates, at, SLICE), columns_of(ups, at, SLICE)
        kept = preactivation + picks * (V.outputs * n) + columns
        tl.store(kept, gate, inside)
        if V.gated:
            tl.store(kept + n, up, inside)
        result = activate(gate.to(tl.float32), up.to(tl.float32), weight, V)
        tl.store(activation + picks * n + columns, result.to(tile.dtype), inside)


@triton.jit
def _kept(
    rows: tensor, real: tensor, first: tensor, n: tensor, V: constexpr
) -> tuple[tensor, tensor]:
    columns = first + tl.arange(0, V.slice)[None, :]
    inside = real & (columns < n)
    gate = tl.load(rows + columns, inside, 0.0)
    return gate, tl.load(rows + n + columns, inside, 0.0) if V.gated else gate


@triton.jit
def write_gate_grad(
    tile: tensor,
    out: tensor,
    preactivation: tensor,
    activation: tensor,
    dots: tensor,
    weight: tensor,
    picks: tensor,
    real: tensor,
    first: tensor,
    n: tensor,
    V: constexpr,
) -> None:
    """GateGrad. Unless `activation` is null, it writes that again too, for DownGrad."""
    SLICE: constexpr = V.slice
    kept, out = preactivation + picks * (V.outputs * n), out + picks * (V.outputs * n)
    for_down = tl.where(activation.to(tl.int64) != 0, n, 0)  # its columns
    following = _kept(kept, real, first, n, V)
    for at in tl.static_range(0, tile.shape[1], SLICE):
        gate, up = following[0].to(tl.float32), following[1].to(tl.float32)
        if at + SLICE < tile.shape[1]:  # the compiler would not move these above the stores
            following = _kept(kept, real, first + at + SLICE, n, V)
        columns = first + at + tl.arange(0, SLICE)[None, :]
        inside = columns < n
        grad = columns_of(tile, at, SLICE).to(tl.float32)
        grad_gate, grad_up, terms = differentiate(grad, gate, up, weight, V)
        grad_gate, grad_up = grad_gate.to(tile.dtype), grad_up.to(tile.dtype)
        if V.interleaved:
            outputs = 2 * (first + at) + tl.arange(0, 2 * SLICE)[None, :]
            tl.store(out + outputs, tl.interleave(grad_gate, grad_up), real & (outputs < 2 * n))
        else:
            tl.store(out + columns, grad_gate, real & inside)
            if V.gated:
                tl.store(out + n + columns, grad_up, real & inside)
        result = activate(gate, up, weight, V).to(tile.dtype)
        tl.store(activation + picks * n + columns, result, real & (columns < for_down))

        part = tl.sum(terms, 1, keep_dims=True)  # where `gate` and `up` are zeros, so are they
        if at % _DOT_COLUMNS.value == 0:
            dot = part
        else:
            dot += part
        if (at + SLICE) % _DOT_COLUMNS.value == 0:
            number, parts = (first + at) // _DOT_COLUMNS, tl.cdiv(n, _DOT_COLUMNS)
            place = picks * parts + number
            tl.store(dots + place, dot, real & (place < (picks + 1) * parts))
