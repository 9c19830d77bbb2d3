"""A pass whose rows the copy engines carry. No SM waits for the link, or touches it.

The dispatch kernel packs this rank's tokens in its own memory, by piece and by target. A stream
copies each run to its target and then writes the signal. Results come back into the same layout,
where the combine kernel sums them. The received rows lie as they would if kernels had moved them,
so the results have the same bits.

Copies cannot look at the failure flags. After a failure they carry stale rows, and the kernels that
follow them empty the chunk or poison the sums.
"""

from typing import Any

import numpy as np

from overlap.a2a.faults import NO_RECORD
from overlap.a2a.handle import Spec
from overlap.a2a.ops import Transfer
from overlap.a2a.rows import Format
from overlap.a2a.shared import SharedTransport
from overlap.a2a.shared_lowering import SharedLowering
from overlap.a2a.signals import Signal
from overlap.cuda import Plan, Stream
from overlap.sm_partition import Lanes


class DirectCopies(SharedLowering):
    """Between the ranks' GPUs. Each direction loads both of the link's, so they share a stream."""

    def __init__(self, transport: SharedTransport, spec: Spec, lanes: Lanes, this: Any) -> None:
        super().__init__(transport, spec, lanes, this)
        self.summing = lanes.aside
        self.outward = self.inward = lanes.outward
        # With no SMs of its own, each launch waits for a gap between other kernels, but is then
        # over at once. So one packs all the tokens that are there, and one sums a whole chunk.
        in_gaps = lanes.comm.sms >= lanes.compute.sms
        self._sums = spec.pieces_each if in_gaps else 1
        self._packs = self._sums * (spec.chunks if in_gaps and not transport.is_second else 1)

    def _at_home(self, row: Format, pieces: int) -> Transfer:
        job = self.transfer(row, writes=True)
        return job._replace(rows=job.rows * pieces, in_flight=0, gb_s=None, pieces=pieces)

    def carry(
        self, plan: Plan, row: Format, here: Any, there: Any, runs: Any, piece: int, outward: bool
    ) -> None:
        """Add a piece's copies."""
        peers, starts = self.transport.peers, self.this.handle.starts
        link, stream = (peers.outward, self.outward) if outward else (peers.inward, self.inward)
        with link.carrying(plan, stream, row.bytes, starts, piece):
            self.ops.carry(plan, stream, row, here, there, runs, piece, outward)

    def write_signal(self, plan: Plan, stream: Stream, signal: Signal, piece: int) -> None:
        """Raise it after the stream's copies."""
        handshake = self.signals.handshake(self.spec.channel, raises=signal, level=piece + 1)
        self.ops.write_signal(plan, stream, handshake)

    def begin(self, plan: Plan) -> None:
        """If every rank had this one's counts, the routes would be those of the packed rows."""
        super().begin(plan)
        spec, transport, handle = self.spec, self.transport, self.this.handle
        if spec.cut is not None:
            own = transport.counts[transport.rank, spec.channel]
            self.ops.place(
                plan, self.sending, self.signals.handshake(spec.channel, awaits=Signal.READY),
                NO_RECORD, spec.cut, handle.counting, handle.routes, None,
                np.broadcast_to(own, (transport.ranks, len(own))),
            )  # fmt: skip

    def _pack(self, plan: Plan, piece: int) -> None:
        this, row, stream = self.this, self.spec.out, self.sending
        ready = self.signals.handshake(self.spec.channel, awaits=Signal.READY, lowers=piece == 0)
        if row is None:
            self.ops.signal(plan, stream, ready)
        else:
            job = self._at_home(row, self._packs)
            self.ops.dispatch(
                plan, stream, ready, job, this.tokens, this.handle, piece, this.packed_at
            )
        plan.follow(self.outward, stream)

    def send_piece(self, plan: Plan, piece: int) -> None:
        this, row = self.this, self.spec.out
        if piece % self._packs == 0:
            self._pack(plan, piece)
        if row is not None:
            self.carry(plan, row, this.packed, this.targets, this.handle.runs.sent, piece, True)
        self.write_signal(plan, self.outward, Signal.SENT, piece)

    def sum_piece(self, plan: Plan, piece: int) -> None:
        this, row, stream = self.this, self.spec.back, self.summing
        handshake = self.awaiting(plan, self.inward, Signal.PUBLISHED, piece)
        if row is not None:
            self.carry(plan, row, this.returned, this.sources, this.handle.runs.sent, piece, False)
        if (piece + 1) % self._sums:
            return
        plan.follow(stream, self.inward)
        if row is None:
            self.ops.signal(plan, stream, handshake)
            return
        job, first = self._at_home(row, self._sums), piece + 1 - self._sums
        self.ops.combine(
            plan, stream, handshake, job, this.sums, this.handle, first, this.returned_at
        )


class StagedCopies(DirectCopies):
    """Through host memory, with a stream for each direction.

    A piece is fetched as soon as it is sent, so that the host's queueing of the later ones does not
    leave one direction idle.
    """

    def __init__(self, transport: SharedTransport, spec: Spec, lanes: Lanes, this: Any) -> None:
        super().__init__(transport, spec, lanes, this)
        self.inward = lanes.inward

    def send_piece(self, plan: Plan, piece: int) -> None:
        super().send_piece(plan, piece)
        this, row, runs = self.this, self.spec.out, self.this.handle.runs
        self.signals.wait(plan, self.inward, self.spec.channel, Signal.SENT, piece + 1)
        if row is not None:
            self.carry(plan, row, this.received, this.targets, runs.arrived, piece, False)

    def acquire(self, plan: Plan, chunk: int) -> None:
        self.accept(plan, self.acquiring(Signal.SENT, self.spec.pieces_of(chunk)[-1]), chunk)

    def publish(self, plan: Plan, chunk: int) -> None:
        """The results are not yet where the other ranks can reach them."""

    def sum_piece(self, plan: Plan, piece: int) -> None:
        this, row, runs = self.this, self.spec.back, self.this.handle.runs
        if row is not None:
            self.carry(plan, row, this.results, this.sources, runs.arrived, piece, True)
        self.write_signal(plan, self.outward, Signal.PUBLISHED, piece)
        super().sum_piece(plan, piece)
