"""A small model of a layer's step, from which `auto` picks the budget and the chunks.

The constants are an H100's. Only their ratios matter, and the choices lie on flat optima.
"""

import functools
from typing import NamedTuple

#: The values that `auto` picks among.
BUDGETS, CHUNKS = (2, 4, 8, 12, 16, 20, 24, 32), (1, 2, 4)

_SMS, _FLOPS, _MEMORY_BYTES = 132, 680e12, 2.9e12
#: The card is limited by its power, so fewer SMs run at a higher clock.
_SM_EXPONENT = 0.8
_FP8_GAIN = 1.45
#: On average an expert's last tile is this many rows too long.
_PADDING_ROWS = 48
#: For each pass of each chunk: the ends of its kernels, and the host's time to queue it.
_CHUNK_SECONDS, _HOST_CHUNK_SECONDS = 0.1e-3, 0.12e-3
_HOST_PASS_SECONDS = 0.8e-3
#: A budget is kept for all later calls, so it is chosen for one that is worth overlapping.
_BUDGET_TOKENS = 8192


class Link(NamedTuple):
    """Bytes a second, each way."""

    rate: float
    #: What each comm SM adds, in a dispatch and in a combine.
    dispatch: float
    combine: float


#: Through host memory half of the SMs read across the link, which its latency limits.
HOST = Link(34e9, 14e9, 14e9)
OWN_MEMORY = Link(1.2e12, 52e9, 78e9)
#: Not measured: the rates that NVLink and a 400 Gb/s port are sold with, less their overheads.
PEERS = OWN_MEMORY._replace(rate=300e9)
NETWORK = OWN_MEMORY._replace(rate=45e9)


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


def _products(layer: Layer, tokens: int, chunks: int, sms: int) -> tuple[float, float]:
    """The seconds of the experts in one pass, and of the weight gradients."""
    picks, weights = tokens * layer.top_k, 3 * layer.hidden * layer.intermediate
    rate = _FLOPS * (sms / _SMS) ** _SM_EXPONENT * (_FP8_GAIN if layer.fp8 else 1)
    stream_weights = 2 * weights * layer.local_experts / _MEMORY_BYTES
    padded = picks / chunks + _PADDING_ROWS * min(layer.local_experts, picks / chunks)
    summing = 2 * picks * layer.bytes_back / _MEMORY_BYTES
    chunk = max(2 * weights * padded / rate, stream_weights) + _CHUNK_SECONDS
    return chunks * chunk + summing, max(2 * weights * picks / rate, stream_weights)


def _transfers(layer: Layer, link: Link, tokens: int, sms: int) -> tuple[float, float]:
    """The seconds of a dispatch and of a combine, under even routing."""
    rows = tokens * (layer.ranks - 1) * (1 - (1 - 1 / layer.ranks) ** layer.top_k)
    out, back = (min(link.rate, sms * each) for each in (link.dispatch, link.combine))
    return rows * layer.bytes_out / out, rows * layer.bytes_back / back


def step_seconds(layer: Layer, link: Link, tokens: int, chunks: int, sms: int | None) -> float:
    """A forward and a backward pass with `sms` comm SMs, or for None the serial schedule."""
    dispatch, combine = _transfers(layer, link, tokens, sms or _SMS)
    experts, weight_grads = _products(layer, tokens, chunks, _SMS - (sms or 0))
    if sms is None:
        forward = dispatch + experts + combine
        backward = forward + weight_grads
    else:
        # The busier lane never idles, but for the other's first and last chunk.
        computed = max(dispatch + experts / chunks, dispatch / chunks + experts)
        forward = max(dispatch + combine, computed + combine / chunks)
        backward = max(forward, computed + weight_grads)
    host = _HOST_PASS_SECONDS + chunks * _HOST_CHUNK_SECONDS
    return max(forward, host) + max(backward, host)


@functools.lru_cache(maxsize=1024)
def best_chunks(layer: Layer, link: Link, tokens: int, sms: int) -> int:
    """The fewest that give the shortest step."""
    return min(CHUNKS, key=lambda chunks: step_seconds(layer, link, tokens, chunks, sms))


@functools.lru_cache(maxsize=1024)
def overlap_pays(layer: Layer, link: Link, tokens: int, sms: int) -> bool:
    """Whether it should beat the serial schedule by more than the model's error."""
    overlapped = step_seconds(layer, link, tokens, best_chunks(layer, link, tokens, sms), sms)
    return 1.03 * overlapped < step_seconds(layer, link, tokens, 1, None)


def best_budget(layer: Layer, link: Link, tokens: int, chunks: int | None, most: int) -> int:
    """The fewest SMs, up to `most`, that give the shortest step."""
    tokens = max(tokens, _BUDGET_TOKENS)

    def seconds(sms: int) -> float:
        count = chunks or best_chunks(layer, link, tokens, sms)
        return step_seconds(layer, link, tokens, count, sms)

    return min((sms for sms in BUDGETS if sms <= max(2, most)), key=seconds)
