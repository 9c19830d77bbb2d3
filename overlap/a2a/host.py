"""The staged transport whose mover is our copy kernel: rows stop half way, in host memory.

Half of the comm lane packs rows into the targets' receive buffers, while the other half copies
those that have come into the GPU's memory. Results go the same way back.
"""

from typing import Any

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

#: What keeps PCIe 5 x16 busy. More would queue up and slow the GEMMs.
HOST_BYTES_IN_FLIGHT = 42 * 1024
_MOST_PIECES = 16


class _Exchange(SharedExchange):
    #: This rank's receive buffer and its send buffer.
    arriving: Rows
    leaving: Rows


class HostTransport(SharedTransport):
    """For GPUs that cannot reach each other's memory."""

    name = "host"
    staged = True
    usual_bytes_in_flight = HOST_BYTES_IN_FLIGHT
    _exchange = _Exchange
    #: A shorter piece would spend too much of its time on starting and ending.
    least_piece_bytes = 6 * 2**20

    def _share(self, size: int) -> SharedMemory:
        return HostMemory(self.peers.group, self.device, size)

    def _pieces_each(self, request: Request, most_tokens: int, chunks: int) -> int:
        x = request.tokens.x
        chunk_bytes = most_tokens // chunks * x.shape[1] * x.itemsize
        return max(1, min(_MOST_PIECES // chunks, chunk_bytes // self.least_piece_bytes))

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
        return _Lowering(self, exchange.spec, exchange.lanes, this)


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
        this, row, stream, transport = self.this, self.spec.out, self.summing, self.transport
        for piece in self.spec.pieces_of(chunk):
            if self.spec.captured:
                plan.wait(stream, self._sent[piece])
            handshake, starts = self.awaiting(plan, stream, Signal.SENT, piece), this.handle.starts
            if row is None:
                self.ops.signal(plan, stream, handshake)
                continue
            job = self.transfer(row, transport.reads_in_flight, received=True)
            with transport.peers.inward.carrying(plan, stream, row.bytes, starts, piece):
                self.ops.copy(
                    plan, stream, handshake, job, this.arriving, this.received, starts, piece
                )

    def combine(self, plan: Plan, chunk: int) -> None:
        for piece in self.spec.pieces_of(chunk):
            self._send_results(plan, piece)
            if self.spec.captured:
                plan.follow(self.summing, self.sending)
            self.sum_piece(plan, piece)

    def _send_results(self, plan: Plan, piece: int) -> None:
        this, row, stream, transport = self.this, self.spec.back, self.sending, self.transport
        handshake, starts = self.publishing(piece), this.handle.starts
        if row is None:
            self.ops.signal(plan, stream, handshake)
            return
        job = self.transfer(row, transport.writes_in_flight, received=True)
        with transport.peers.outward.carrying(plan, stream, row.bytes, starts, piece):
            self.ops.copy(
                plan, stream, handshake, job, this.results, this.leaving, starts, piece, writes=True
            )
