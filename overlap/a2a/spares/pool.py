"""The memory of a rank's spare slots. All layers use the same, one pass after another."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from overlap.a2a.buffers import BufferSet
from overlap.a2a.memory import SharedMemory
from overlap.a2a.peers import Peers
from overlap.a2a.rows import Blocks, Format
from overlap.a2a.spares.ops import Part
from overlap.cuda import Cache, padded

#: Weights are received, and gradients are sent.
Name = Literal["receive", "send"]
#: The dtype and the shape of one expert's tensor.
Like = tuple[torch.dtype, Sequence[int]]


class Slots(NamedTuple):
    """A pool, laid out for one kind of pass."""

    parts: tuple[Part, ...]
    #: This rank's, each [slots, ...].
    tensors: list[Tensor]
    pools: Blocks


class Pool:
    """Each channel has one for weights and one for gradients. They grow on all ranks together."""

    def __init__(
        self, peers: Peers, device: torch.device, share: Callable[[int], SharedMemory]
    ) -> None:
        self.buffers = BufferSet(peers, device, share, headroom=1)
        self._layouts, self._slots = Cache[Any](), Cache[Slots]()
        self._sizes: dict[tuple[int, Name], int] = {}

    @property
    def bytes(self) -> int:
        """What the largest passes so far have needed, on each rank."""
        return sum(self._sizes.values())

    def slots(self, channel: int, name: Name, count: int, likes: tuple[Like, ...]) -> Slots:
        """Room for `count` experts' tensors. All ranks ask for the same."""
        parts, size = self._layouts.get((count, likes), _layout, count, likes)
        if size > self._sizes.get((channel, name), 0):
            self.buffers.reserve(channel, name, Format(torch.uint8, size, 1), 1)
            self._sizes[channel, name] = size
            self._slots.clear()
        key = (channel, name, count, likes)
        return self._slots.get(key, self._view, *key, parts, size)

    # The views outlive a call, and inference tensors could not be written in a training step.
    @torch.inference_mode(False)
    def _view(
        self,
        channel: int,
        name: Name,
        count: int,
        likes: tuple[Like, ...],
        parts: tuple[Part, ...],
        size: int,
    ) -> Slots:
        whole = Format(torch.uint8, size, 1)
        own = self.buffers.own(channel, name, whole).x[0]
        tensors = [
            own[part.offset :][: count * part.bytes].view(dtype).view(count, *shape)
            for part, (dtype, shape) in zip(parts, likes, strict=True)
        ]
        return Slots(parts, tensors, self.buffers.everyones(channel, name, whole).x)


def _layout(count: int, likes: tuple[Like, ...]) -> tuple[tuple[Part, ...], int]:
    parts, end = [], 0
    for dtype, shape in likes:
        parts.append(Part(dtype, prod(shape) * dtype.itemsize, end))
        end += padded(count * parts[-1].bytes)
    return tuple(parts), end
