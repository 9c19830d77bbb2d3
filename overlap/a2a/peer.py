"""The direct transport: our kernels, or the copy engines, address the other GPUs' memory.

A row is written once, into the memory of the rank that needs it. The experts gather it there, and
write their results straight into the send buffer. A forward pass's rows go to the heap, where its
backward pass finds them again. All other passes use the channel's receive buffer.
"""

from collections.abc import Sequence
from typing import Any

import torch

from overlap.a2a.copy_engines import DirectCopies
from overlap.a2a.counters import Counters
from overlap.a2a.handle import Exchange, Request, Spec
from overlap.a2a.header import Header
from overlap.a2a.heap import Heap, Span
from overlap.a2a.memory import SharedMemory, on_device
from overlap.a2a.ops import Ops
from overlap.a2a.peers import Peers
from overlap.a2a.rows import Buffers, Format, Rows
from overlap.a2a.shared import SharedTransport
from overlap.a2a.shared_lowering import SharedLowering
from overlap.a2a.signals import CHANNELS
from overlap.a2a.transport import Lowering
from overlap.errors import InputError


class PeerTransport(SharedTransport):
    """Over NVLink or PCIe, by CUDA IPC. CPU ranks share host memory instead."""

    name = "peer"

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        peers: Peers,
        counters: Counters,
        *,
        pcie: bool = False,
    ) -> None:
        self.heap = Heap(peers, device, self.share)
        #: For each channel, the span of its heap that each rank has offered to the current call.
        self._offers: list[list[Sequence[int]]] = [[] for _ in range(CHANNELS)]
        super().__init__(ops, device, peers, counters, pcie=pcie)

    def share(self, size: int) -> SharedMemory:
        return on_device(self.peers.group, self.device, size)

    def _offer(self, header: Header, channel: int, tokens: int) -> list[int]:
        everyone = self.meeting.gather(header, (*self.heap.take(), tokens))
        self._offers[channel] = everyone
        return [numbers[-1] for numbers in everyone]

    def _own_offer(self, channel: int) -> Span:
        return Span(*self._offers[channel][self.rank][:3])

    def _meet(self, request: Request) -> list[int]:
        return self._offer(request.header, request.channel, len(request.tokens))

    def _room(self, header: Header, channel: int, row: Format, rows: int) -> int:
        def offered() -> int:
            return min([numbers[2] for numbers in self._offers[channel]]) // row.x_bytes

        try:
            for_picks = self.buffers.reserve(channel, None, row, rows)
        except InputError:  # the runtime goes on after that
            self.heap.give_back(self._own_offer(channel))
            raise
        if offered() < rows or self.heap.is_empty:
            self.heap.give_back(self._own_offer(channel))
            self.heap.grow(rows * row.x_bytes)
            self._offer(header, channel, 0)
        return min(for_picks, offered())

    def _targets(self, spec: Spec) -> Buffers:
        assert spec.out is not None
        if spec.cut is None:
            return self.buffers.everyones(spec.channel, "receive", spec.out)
        _, ids, weights = self.buffers.everyones(spec.channel, None, spec.out)
        return Buffers(self.heap.blocks(self._offers[spec.channel]), ids, weights)

    def _allocate(self, exchange: Exchange) -> None:
        spec, buffers = exchange.spec, self.buffers
        if spec.out is not None and spec.cut is None:
            exchange.received = buffers.own(spec.channel, "receive", spec.out)
        elif spec.out is not None:
            span, picks = self._own_offer(spec.channel), buffers.own(spec.channel, None, spec.out)
            x = self.heap.keep(span, exchange.handle.rows, spec.out, for_good=spec.captured)
            exchange.received = Rows(x, picks.ids, picks.weights)
        if spec.back is not None:
            exchange.results = buffers.own(spec.channel, "send", spec.back)

    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        kind = DirectCopies if exchange.spec.by_copy_engines else SharedLowering
        return kind(self, exchange.spec, exchange.lanes, this)

    def close(self) -> None:
        self._node.close(self.heap.segments)
