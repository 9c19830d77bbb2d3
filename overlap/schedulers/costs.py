"""A small model of a layer's step, from which `auto` picks the budget and the chunks.

The constants are an H100's. Only their ratios matter, and the choices lie on flat optima.
"""

import functools
import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

#: The values that `auto` picks among.
BUDGETS, CHUNKS = (2, 4, 8, 12, 16, 20, 24, 32), (1, 2, 3, 4, 6)
#: For a collective, whose chunks must divide the number that it has counted.
EVEN_CHUNKS = (1, 2, 4)

_SMS, _FLOPS, _MEMORY_BYTES = 132, 680e12, 2.9e12
#: The card is limited by its power, so fewer SMs run at a higher clock. Four cost nothing.
_FULL_SPEED_SMS, _SM_EXPONENT = 128, 0.8
_FP8_GAIN = 1.45
#: On average an expert's last tile is this many rows too long, and a GEMM ends half a tile late.
_PADDING_ROWS, _TILE_ELEMENTS = 48, 128 * 256
#: For each pass of each chunk: its small kernels, a transfer's start, and the host's time.
_CHUNK_SECONDS, _TRANSFER_SECONDS, _HOST_CHUNK_SECONDS = 60e-6, 15e-6, 60e-6
_HOST_PASS_SECONDS = 0.9e-3
#: A budget is kept for all later calls, so it is chosen for one that is worth overlapping.
_BUDGET_TOKENS = 8192
#: By how much a chunk may be larger than its neighbour nearer the end.
_GROWTHS = (1.5, 2, 3, 6)
#: Uneven chunks are made of this many parts, so that the usual token counts give full tiles.
_PARTS = 16
#: The share of a step's passes that have a partner, with a usual number of micro-batches.
_PAIRED_SHARE = 3 / 4
#: Experts that take less do not cover the host's time between two turns of a pair.
_SHORT_SECONDS = 3e-3

#: The sizes of a call's chunks, in proportion.
Shares = tuple[int, ...]
WHOLE: Shares = (1,)


class Link(NamedTuple):
    """Bytes a second, each way."""

    rate: float
    #: What each comm SM adds.
    sm: float
    #: If it is the first of two hops: the nodes that it joins, and the rate inside each.
    nodes: int = 0
    onward_rate: float = math.inf

    @property
    def full_sms(self) -> int:
        """The smallest of the `BUDGETS` that keeps it busy."""
        return next((sms for sms in BUDGETS if sms * self.sm >= self.rate), BUDGETS[-1])


#: What is assumed of a kind of link, where timings must not decide or there are none.
PCIE, OWN_MEMORY = Link(38e9, 14e9), Link(1.2e12, 52e9)
#: Not measured here: the published rates of NVLink and a 400 Gb/s port, and of an SM on each.
NVLINK, NETWORK = Link(300e9, 28e9), Link(45e9, 14e9)


class Layer(NamedTuple):
    """What a token costs."""

    hidden: int
    intermediate: int
    top_k: int
    local_experts: int
    ranks: int
    #: Of a row in a dispatch, and in a combine.
    bytes_out: int
    bytes_back: int
    fp8: bool
    gated: bool = True

    @property
    def rows(self) -> float:
        """Those that reach other ranks, under even routing."""
        return self.rows_among(self.ranks)

    def rows_among(self, places: int) -> float:
        """The same if it goes once to each of so many ranks or nodes."""
        return (places - 1) * (1 - (1 - 1 / places) ** self.top_k)


def _flops(layer: Layer, sms: int) -> float:
    return _FLOPS * min(1, sms / _FULL_SPEED_SMS) ** _SM_EXPONENT * (_FP8_GAIN if layer.fp8 else 1)


def _products(layer: Layer, picks: float, sms: int) -> float:
    """The seconds of two products over all the weights."""
    weights = (2 + layer.gated) * layer.hidden * layer.intermediate
    return 2 * weights * max(picks / _flops(layer, sms), layer.local_experts / _MEMORY_BYTES)


def _chunk(layer: Layer, tokens: float, sms: int) -> float:
    """The seconds of a chunk's experts in one pass."""
    picks = tokens * layer.top_k
    padded = picks + _PADDING_ROWS * min(layer.local_experts, picks)
    late = _TILE_ELEMENTS * (layer.hidden + 1.5 * layer.intermediate) * sms / _flops(layer, sms)
    summing = (picks + tokens * layer.rows) * layer.bytes_back / _MEMORY_BYTES
    return _products(layer, padded, sms) + late + summing + _CHUNK_SECONDS


def _hops(layer: Layer, link: Link, sms: int) -> tuple[float, float]:
    """The seconds that each hop takes for a token, for each byte of a row.

    Chunks queue on the slower hop, and the faster one only delays them.
    """
    first = layer.rows_among(link.nodes or layer.ranks) / min(link.rate, sms * link.sm)
    return first, layer.rows / link.onward_rate


def _transfers(layer: Layer, link: Link, tokens: float, sms: int) -> tuple[float, float]:
    """The seconds of a dispatch and of a combine."""
    per_byte = tokens * max(_hops(layer, link, sms))
    out, back = per_byte * layer.bytes_out, per_byte * layer.bytes_back
    return out + _TRANSFER_SECONDS, back + _TRANSFER_SECONDS


def step_seconds(layer: Layer, link: Link, tokens: int, shares: Shares, sms: int | None) -> float:
    """A forward and a backward pass with `sms` comm SMs, or for None the serial schedule."""
    compute_sms, sizes = _SMS - (sms or 0), [tokens * share / sum(shares) for share in shares]
    transfers = [_transfers(layer, link, size, sms or _SMS) for size in sizes]
    moved, computed, ends = 0.0, 0.0, []
    for size, (dispatch, _) in zip(sizes, transfers, strict=True):
        moved, onward = moved + dispatch, size * min(_hops(layer, link, sms or _SMS))
        computed = max(computed, moved + onward * layer.bytes_out)
        computed += _chunk(layer, size, compute_sms)
        ends.append(computed + onward * layer.bytes_back)
    for end, (_, combine) in zip(ends, transfers, strict=True):
        moved = max(moved, end) + combine
    weight_grads = _products(layer, tokens * layer.top_k, compute_sms)
    backward = max(moved, (moved if sms is None else computed) + weight_grads)
    host = _HOST_PASS_SECONDS + len(shares) * _HOST_CHUNK_SECONDS
    return max(moved, host) + max(backward, host)


def _tapers(chunks: int) -> Iterator[Shares]:
    """Nothing hides the first chunk's dispatch, nor in a forward pass the last one's combine."""
    yield WHOLE * chunks
    for growth, last in product(_GROWTHS, (1, 2, _PARTS)) if 1 < chunks <= _PARTS // 2 else ():
        sizes = [min(growth**at, last * growth ** (chunks - 1 - at)) for at in range(chunks)]
        shares = [max(1, round(_PARTS * size / sum(sizes))) for size in sizes]
        shares[shares.index(max(shares))] += _PARTS - sum(shares)
        if min(shares) > 0:
            yield tuple(shares)


def _link_bound(layer: Layer, link: Link) -> bool:
    """Whether a dispatch takes much longer than the experts that it feeds."""
    dispatch, _ = _transfers(layer, link, _BUDGET_TOKENS, _SMS)
    return dispatch > 1.5 * _chunk(layer, _BUDGET_TOKENS, _SMS)


@functools.lru_cache(maxsize=1024)
def best_shares(
    layer: Layer, link: Link, tokens: int, counts: tuple[int, ...], in_pairs: bool = False
) -> Shares:
    """Those that give the shortest step, in one of these numbers of chunks.

    A paired pass hides its traffic without chunks, unless the link has to be busy all the time.
    """
    sms, paired = link.full_sms, _PAIRED_SHARE * (in_pairs and not _link_bound(layer, link))

    def seconds(shares: Shares) -> float:
        sizes = (tokens * share / sum(shares) for share in shares)
        work = 2 * sum(_chunk(layer, size, _SMS - sms) + _HOST_CHUNK_SECONDS for size in sizes)
        return paired * work + (1 - paired) * step_seconds(layer, link, tokens, shares, sms)

    return min(dict.fromkeys(shares for count in counts for shares in _tapers(count)), key=seconds)


@functools.lru_cache(maxsize=1024)
def overlap_pays(layer: Layer, link: Link, tokens: int, shares: Shares) -> bool:
    """Whether it should beat the serial schedule by more than the model's error."""
    overlapped = step_seconds(layer, link, tokens, shares, link.full_sms)
    return 1.01 * overlapped < step_seconds(layer, link, tokens, WHOLE, None)


@functools.lru_cache(maxsize=64)
def one_turn(layer: Layer, link: Link) -> bool:
    """Whether the experts are too short for DeepSeek-V3's order of a pair."""
    return _link_bound(layer, link) or _chunk(layer, _BUDGET_TOKENS, _SMS) < _SHORT_SECONDS


def least_picks_of_a_copy(link: Link) -> int:
    """Those that take as long as an expert's weights take on the link, in a pass of either kind.

    A weight is two bytes, and costs each pick two operations. Backward has twice as much of both.
    """
    return round(_FLOPS / link.rate)


def best_budget(layer: Layer, link: Link, tokens: int, counts: tuple[int, ...], most: int) -> int:
    """The fewest SMs, up to `most`, that give the shortest step."""
    tokens = max(tokens, _BUDGET_TOKENS)
    shares = best_shares(layer, link, tokens, counts)
    budgets = [sms for sms in BUDGETS if sms <= max(2, most)]
    return min(budgets, key=lambda sms: step_seconds(layer, link, tokens, shares, sms))
