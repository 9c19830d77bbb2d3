"""The copies' part of a pass. It goes through three signals of its own, as the rows do.

    READY       the rank's slots are free, and in a call's first pass its counts are written
    SENT        its experts' weights are in the slots of their copies
    PUBLISHED   its slots hold the gradients of so many projections

A pass that returns no gradients raises PUBLISHED as soon as its weights have come.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from overlap.a2a.header import Header
from overlap.a2a.ops import Handshake
from overlap.a2a.ops.base import LEVEL
from overlap.a2a.signals import Signal
from overlap.a2a.spares.ops import Lent, Move, Part
from overlap.a2a.spares.pool import Like
from overlap.a2a.spares.spares import Placement
from overlap.cuda import Event, Plan, Stream
from overlap.sm_partition import Lanes

_PROJECTIONS = 2


class CopyExchange:
    """One pass's tensors. It must live until the caller's stream has waited for the pass.

    Args:
        weights: Those of this rank's experts that a copy needs. Each is contiguous, and [L, ...].
        grads: What each gradient that returns will be like.
    """

    grads: Lent

    def __init__(
        self,
        placement: Placement,
        header: Header,
        channel: int,
        weights: list[Tensor],
        grads: tuple[Like, ...] = (),
    ) -> None:
        self.placement, self.channel = placement, channel
        self.table, self.crossing = placement.table, placement.crossing
        self.first = placement.frame is not None
        node, pool, count = placement.spares.node, placement.spares.pool, placement.sizes.slots
        likes = tuple([(tensor.dtype, tensor.shape[1:]) for tensor in weights])
        self.weight_slots = pool.slots(channel, "receive", count, likes)
        self.grad_slots = pool.slots(channel, "send", count, grads) if grads else None
        self.weights = Lent(weights, [w.data_ptr() for w in weights], self.weight_slots.pools)
        if not self.first:
            node.last_pass.follow()
            node.signals.note_pass(channel, header)

    def add_to(self, grads: list[Tensor]) -> None:
        """Name the own experts' gradients, once they are allocated."""
        assert self.grad_slots is not None
        self.grads = Lent(grads, [grad.data_ptr() for grad in grads], self.grad_slots.pools)

    def take_back(self) -> None:
        """The weights are about to be sent again, with the rows. No rank waits for them yet."""
        spares = self.placement.spares
        spares.node.signals.words[spares.hop.rank, self.channel, Signal.SENT, LEVEL] = 0


class CopyLowering:
    """Adds it to launch plans, in the order of the methods. `this` is a `Ref` of the exchange."""

    def __init__(self, exchange: CopyExchange, lanes: Lanes, this: Any) -> None:
        self._exchange, self._lanes, self._this = exchange, lanes, this
        self._spares, self._channel = exchange.placement.spares, exchange.channel
        self._signals, self._signal = self._spares.node.signals, self._spares.hop.ops.signal
        self._sent: Event | None = None

    def _awaiting(self, signal: Signal, **more: Any) -> Handshake:
        return self._signals.handshake(self._channel, awaits=signal, **more)

    def _move(self, number: int, part: Part) -> Move:
        hop = self._spares.hop
        in_flight = hop.link.bytes_in_flight if hop.link else 0
        return Move(self._exchange.placement.sizes, hop.rank, number, part, in_flight)

    def begin(self, plan: Plan) -> None:
        """On the comm lane, before the first rows. A call's first pass has raised READY already."""
        if not self._exchange.first:
            ready = self._signals.handshake(self._channel, raises=Signal.READY)
            self._signal(plan, self._lanes.comm, ready)

    def send(self, plan: Plan) -> None:
        """On the comm lane: push the weights to the copies."""
        stream, this = self._lanes.comm, self._this
        if not self._exchange.first:
            self._signals.wait(plan, stream, self._channel, Signal.READY, 1)
        parts, link = self._exchange.weight_slots.parts, self._spares.peers.lending
        with link.carrying(plan, stream, sum(part.bytes for part in parts), this.crossing, 0):
            for number, part in enumerate(parts):
                job, ready = self._move(number, part), self._awaiting(Signal.READY)
                self._spares.ops.lend(plan, stream, ready, job, this.table, this.weights)
        self._signal(plan, stream, self._awaiting(Signal.READY, lowers=True, raises=Signal.SENT))
        self._sent = plan.record(stream)

    def acquire(self, plan: Plan) -> None:
        """On the compute lane, before the experts read a slot. Only the first call adds anything.

        The event is for a graph, which cannot see that a stream waits for a signal of this rank's.
        """
        if self._sent is None:
            return
        stream, raises = (
            self._lanes.compute,
            None if self._exchange.grad_slots else Signal.PUBLISHED,
        )
        plan.wait(stream, self._sent)
        self._signals.wait(plan, stream, self._channel, Signal.SENT, 1)
        self._signal(plan, stream, self._awaiting(Signal.SENT, lowers=True, raises=raises))
        self._sent = None

    def publish(self, plan: Plan, projection: int) -> None:
        """On the compute lane, after a projection's weight gradients."""
        done = self._signals.handshake(self._channel, raises=Signal.PUBLISHED, level=projection + 1)
        self._signal(plan, self._lanes.compute, done)

    def collect(self, plan: Plan, projection: int, numbers: Sequence[int]) -> None:
        """On the comm lane: add the copies' part to the gradients of these `numbers`.

        It is not on the dispatches' stream, or a paired pass's rows would queue behind its wait.
        """
        stream, slots = self._lanes.aside, self._exchange.grad_slots
        assert slots is not None
        self._signals.wait(plan, stream, self._channel, Signal.PUBLISHED, projection + 1)
        jobs, this = [self._move(number, slots.parts[number]) for number in numbers], self._this
        size, link = sum(job.part.bytes for job in jobs), self._spares.peers.collecting
        with link.carrying(plan, stream, size, this.crossing, 0):
            for job in jobs:
                done = self._awaiting(Signal.PUBLISHED)
                self._spares.ops.collect(plan, stream, done, job, this.table, this.grads)
        if projection == _PROJECTIONS - 1:
            self._lower_sent(plan, stream)

    def end(self, plan: Plan) -> None:
        """On the comm lane, queued after the first combine, in a pass that returns no gradients."""
        self._signals.wait(plan, self._lanes.comm, self._channel, Signal.PUBLISHED, 1)
        self._lower_sent(plan, self._lanes.comm)

    def _lower_sent(self, plan: Plan, stream: Stream) -> None:
        self._signal(plan, stream, self._awaiting(Signal.PUBLISHED, lowers=True))
