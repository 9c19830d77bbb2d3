"""The staged transport in which rows stop half way, in host memory.

If SMs are the mover, half of the comm lane packs rows into the targets' receive buffers, while the
other half copies those that have come into the GPU's memory. Results go the same way back.
"""

from typing import Any

from overlap.a2a.copy_engines import StagedCopies
from overlap.a2a.handle import Exchange, Handle, Request, Spec
from overlap.a2a.header import Header
from overlap.a2a.memory import HostMemory, SharedMemory
from overlap.a2a.rows import Buffers, Format, Rows
from overlap.a2a.shared import SharedExchange, SharedTransport
from overlap.a2a.shared_lowering import SharedLowering
from overlap.a2a.signals import Signal
from overlap.a2a.transport import Lowering
from overlap.cuda import Event, Plan
from overlap.sm_partition import Lanes


class _Exchange(SharedExchange):
    #: This rank's receive buffer and its send buffer.
    arriving: Rows
    leaving: Rows


class HostTransport(SharedTransport):
    """For GPUs that cannot reach each other's memory."""

    name = "host"
    staged = True
    _exchange = _Exchange

    def share(self, size: int) -> SharedMemory:
        return HostMemory(self.peers.group, self.device, size)

    def sends_and_receives_at_once(self, handle: Handle) -> bool:
        return handle.pieces > 1

    def _meet(self, request: Request) -> list[int]:
        return [tokens for (tokens,) in self.gather(request, (len(request.tokens),))]

    def _room(self, header: Header, channel: int, row: Format, rows: int) -> int:
        return self.buffers.reserve(channel, "receive", row, rows)

    def _targets(self, spec: Spec) -> Buffers:
        assert spec.out is not None
        return self.buffers.everyones(spec.channel, "receive", spec.out)

    def _allocate(self, exchange: _Exchange) -> None:
        spec, rows = exchange.spec, exchange.handle.rows
        if spec.out is not None:
            exchange.arriving = self.buffers.own(spec.channel, "receive", spec.out)
            exchange.received = spec.out.empty(rows, self.device)
        if spec.back is not None:
            exchange.leaving = self.buffers.own(spec.channel, "send", spec.back)
            exchange.results = spec.back.empty(rows, self.device)

    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        kind = StagedCopies if exchange.spec.by_copy_engines else _Lowering
        return kind(self, exchange.spec, exchange.lanes, this)


class _Lowering(SharedLowering):
    """A graph may run its branches in any order, and cannot see that a stream waits for a signal
    of this rank's. So there the receiving stream waits for an event of the sending one too.
    """

    def __init__(self, transport: HostTransport, spec: Spec, lanes: Lanes, this: Any) -> None:
        super().__init__(transport, spec, lanes, this)
        self.sending, self.summing = lanes.send, lanes.receive
        self._sent: dict[int, Event] = {}

    def send_piece(self, plan: Plan, piece: int) -> None:
        super().send_piece(plan, piece)
        if self.spec.captured:
            self._sent[piece] = plan.record(self.sending)

    def receive(self, plan: Plan, chunk: int) -> None:
        this, row, stream = self.this, self.spec.out, self.summing
        for piece in self.spec.pieces_of(chunk):
            if self.spec.captured:
                plan.wait(stream, self._sent[piece])
            handshake, starts = self.awaiting(plan, stream, Signal.SENT, piece), this.handle.starts
            if row is None:
                self.ops.signal(plan, stream, handshake)
                continue
            job = self.transfer(row, writes=False, received=True)
            self.ops.copy(plan, stream, handshake, job, this.arriving, this.received, starts, piece)

    def acquire(self, plan: Plan, chunk: int) -> None:
        """The copy has done that."""

    def publish(self, plan: Plan, chunk: int) -> None:
        """The results are not yet where the other ranks can reach them."""

    def combine(self, plan: Plan, chunk: int) -> None:
        for piece in self.spec.pieces_of(chunk):
            self._send_results(plan, piece)
            if self.spec.captured:
                plan.follow(self.summing, self.sending)
            self.sum_piece(plan, piece)

    def _send_results(self, plan: Plan, piece: int) -> None:
        this, row, stream = self.this, self.spec.back, self.sending
        handshake, starts = self.publishing(piece), this.handle.starts
        if row is None:
            self.ops.signal(plan, stream, handshake)
            return
        job = self.transfer(row, writes=True, received=True)
        self.ops.copy(
            plan, stream, handshake, job, this.results, this.leaving, starts, piece, writes=True
        )
