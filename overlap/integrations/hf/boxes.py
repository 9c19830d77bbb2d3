"""Rectangular parts of a tensor."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from overlap._torch_private import local_region

#: The indices in each dimension.
Box = tuple[range, ...]
#: Weights move in blocks of at most this many numbers, which bounds the memory beside the model.
BLOCK_NUMBERS = 2**21


def whole(shape: Sequence[int]) -> Box:
    """All of a tensor."""
    return tuple(map(range, shape))


def held(tensor: Tensor) -> Box:
    """This rank's part of a tensor."""
    offsets, sizes = local_region(tensor)
    return tuple(range(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    """The shape of a tensor that holds the box."""
    return tuple(map(len, box))


def volume(box: Box) -> int:
    """How many numbers the box has."""
    return math.prod(shape_of(box))


def common(one: Box, other: Box) -> Box:
    """The intersection, which may be empty."""
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def shifted(box: Box, dim: int, by: int) -> Box:
    """The box, moved along one dimension."""
    return (*box[:dim], range(box[dim].start + by, box[dim].stop + by), *box[dim + 1 :])


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Where `inner` lies in a tensor that holds `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def blocks(box: Box) -> Iterator[Box]:
    """The box in blocks, in row-major order."""
    if volume(box) <= BLOCK_NUMBERS:
        yield from [box] if volume(box) else []
        return
    first, rest = box[0], box[1:]
    step = max(1, BLOCK_NUMBERS // volume(rest))
    for at in range(0, len(first), step):
        yield from ((first[at : at + step], *inner) for inner in blocks(rest))
