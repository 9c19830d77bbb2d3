"""The steps of a pass through shared memory: who raises which signal, and who waits for it."""

from typing import Any

from overlap.a2a.faults import NO_RECORD
from overlap.a2a.handle import Spec
from overlap.a2a.ops import READS_PER_WRITE, Handshake, Transfer
from overlap.a2a.ops.base import STAMP
from overlap.a2a.rows import Format
from overlap.a2a.shared import SharedTransport
from overlap.a2a.signals import Signal
from overlap.a2a.transport import Lowering
from overlap.cuda import Plan, Stream
from overlap.sm_partition import Lanes


class SharedLowering(Lowering):
    """As it is, our kernels move the rows straight between the ranks' GPUs.

    A pass that only dispatches, or only combines, still goes through all three signals.
    """

    def __init__(self, transport: SharedTransport, spec: Spec, lanes: Lanes, this: Any) -> None:
        super().__init__(spec, lanes, this)
        self.transport, self.ops, self.signals = transport, transport.ops, transport.signals
        if transport.is_second:  # or the first results would wait for the last rows' first hop
            self.summing = lanes.aside

    def transfer(self, row: Format, *, writes: bool, received: bool = False) -> Transfer:
        """Over the link: of one piece's tokens, or of the rows that it brings to a rank."""
        spec, ranks, link = self.spec, self.transport.ranks, self.transport.link
        in_flight = link.bytes_in_flight * (1 if writes else READS_PER_WRITE)
        rows = spec.tokens * (min(row.top_k, ranks - 1 + self.transport.to_self) if received else 1)
        each = -(-rows // (spec.chunks * spec.pieces_each))
        own = -1 if self.transport.to_self else self.transport.rank
        job = Transfer(row, each, in_flight, ranks, own, spec.experts // ranks, link.slowed_to)
        return job._replace(fanout=self.transport.peers.fanout, padded=self.transport.is_second)

    def awaiting(self, plan: Plan, stream: Stream, signal: Signal, piece: int) -> Handshake:
        """Add the wait for a piece, and return the handshake of the kernel that must follow it."""
        self.signals.wait(plan, stream, self.spec.channel, signal, piece + 1)
        return self.acquiring(signal, piece)

    def acquiring(self, signal: Signal, piece: int) -> Handshake:
        """The same handshake, for a kernel that some stream's wait already precedes."""
        last = piece == self.spec.chunks * self.spec.pieces_each - 1
        return self.signals.handshake(self.spec.channel, awaits=signal, lowers=last)

    def publishing(self, piece: int) -> Handshake:
        """The handshake of the kernel after which a piece's results are in the send buffer."""
        return self.signals.handshake(self.spec.channel, raises=Signal.PUBLISHED, level=piece + 1)

    def begin(self, plan: Plan) -> None:
        """A call's first pass has raised READY with its counts, and now places its rows."""
        spec, signals, stream, transport = self.spec, self.signals, self.sending, self.transport
        channel, handle = spec.channel, self.this.handle
        if spec.cut is None:
            self.ops.signal(plan, stream, signals.handshake(channel, raises=Signal.READY))
        signals.wait(plan, stream, channel, Signal.READY, 1)
        if spec.cut is not None:
            self.ops.place(
                plan, stream, signals.handshake(channel, awaits=Signal.READY),
                signals.errors if spec.capacity else NO_RECORD, spec.cut, handle.counting,
                handle.routes, handle.starts, transport.counts[:, channel],
                signals.words[:, channel, Signal.READY, STAMP],
            )  # fmt: skip

    def send(self, plan: Plan, chunk: int) -> None:
        if chunk == 0:
            self.begin(plan)
        if chunk == 0 and self.spec.cut is not None:
            self.transport.peers.redirect(plan, self.sending, self.this.handle.routes)
        for piece in self.spec.pieces_of(chunk):
            self.send_piece(plan, piece)

    def send_piece(self, plan: Plan, piece: int) -> None:
        """Push a piece's tokens, and raise SENT."""
        this, row, stream = self.this, self.spec.out, self.sending
        handshake = self.signals.handshake(
            self.spec.channel, awaits=Signal.READY, lowers=piece == 0,
            raises=Signal.SENT, level=piece + 1,
        )  # fmt: skip
        if row is None:
            self.ops.signal(plan, stream, handshake)
            return
        job = self.transfer(row, writes=True)
        self.ops.dispatch(
            plan, stream, handshake, job, this.tokens, this.handle, piece, this.targets
        )

    def acquire(self, plan: Plan, chunk: int) -> None:
        last = self.spec.pieces_of(chunk)[-1]
        self.accept(plan, self.awaiting(plan, self.lanes.compute, Signal.SENT, last), chunk)

    def accept(self, plan: Plan, handshake: Handshake, chunk: int) -> None:
        """Acquire a chunk's rows on the compute lane.

        A failure empties the chunk only in the pass that sorts its picks. Later passes index by
        that sort, so they need the same rows, stale or not. The combine poisons the result.
        """
        starts = None if self.spec.cut is None else self.this.handle.starts
        self.ops.signal(plan, self.lanes.compute, handshake, starts, self.spec.pieces_of(chunk))

    def publish(self, plan: Plan, chunk: int) -> None:
        self.ops.signal(plan, self.lanes.compute, self.publishing(self.spec.pieces_of(chunk)[-1]))

    def combine(self, plan: Plan, chunk: int) -> None:
        for piece in self.spec.pieces_of(chunk):
            self.sum_piece(plan, piece)

    def sum_piece(self, plan: Plan, piece: int) -> None:
        """Wait for every rank's results of a piece, and pull them."""
        this, row, stream = self.this, self.spec.back, self.summing
        handshake = self.awaiting(plan, stream, Signal.PUBLISHED, piece)
        if row is None:
            self.ops.signal(plan, stream, handshake)
            return
        job = self.transfer(row, writes=False)
        self.ops.combine(plan, stream, handshake, job, this.sums, this.handle, piece, this.sources)
