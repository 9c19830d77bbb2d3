"""Several arrays in one allocation. A tensor costs the host about as much as a launch."""

import functools
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from overlap.cuda import padded


@functools.lru_cache(maxsize=256)
def layout(*sizes: int) -> Sequence[int]:
    """Where arrays of these sizes in bytes start, and then where the last one ends."""
    return 0, *accumulate(map(padded, sizes))


def addresses(memory: Tensor, starts: Sequence[int]) -> list[int]:
    """Those of a `layout`'s arrays."""
    first = memory.data_ptr()
    return [first + start for start in starts[:-1]]


def allocate(like: Tensor, starts: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Memory for a `layout`, which the caller has to hold, and the arrays' addresses."""
    memory = like.new_empty(starts[-1], dtype=torch.uint8)
    return memory, addresses(memory, starts)
