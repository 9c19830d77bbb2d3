"""A call and its passes: a schedule, a transport and some work between the two exchanges."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from overlap import schedulers
from overlap.a2a import (
    Exchange,
    Format,
    Handle,
    Header,
    Kind,
    Levelling,
    Lowering,
    Placement,
    Request,
    Rows,
    Transport,
)
from overlap.cuda import FRAME, Plan, Stream, capturing
from overlap.errors import InputError
from overlap.runtime.engine import Engine
from overlap.schedulers import Phase, Program, Routed, Step, costs
from overlap.sm_partition import Lanes

#: The least capacity of a call without gradients: the few picks of decoding are never near even.
#: A graph's call goes without it, since it must fit the buffers of a step that had gradients.
_DECODING_PICKS = 4096


def announce(
    engine: Engine, layer: int, grad: bool, experts: int, row: Format, waits: bool
) -> Header:
    """Begin a call. `waits` says whether its host has to read the counts."""
    transport = engine.transport
    if capturing(engine.device):
        if waits or not transport.capturable:
            raise InputError(
                "this call waits for the GPU, so a CUDA graph cannot capture it. That needs "
                "capacity_factor, the fused experts, and one rank or the peer or host transport; "
                "across nodes also network: kernels"
            )
        transport.health.captured = True
    engine.calls += 1
    header = Header.first(layer, engine.calls, grad, experts, row, engine.automatic.in_pairs)
    transport.health.begin(header)
    return header


@dataclass(slots=True)
class Call:
    """A call whose ranks have agreed on its routing."""

    engine: Engine
    handle: Handle
    #: Whether its passes overlap nothing, unless they are paired.
    alone: bool
    #: Whether its passes, if they are paired, take one turn each.
    one_turn: bool
    #: That of its first pass, which has begun with the counting.
    channel: int
    #: The one that the handle belongs to.
    transport: Transport

    @classmethod
    def begin(
        cls,
        engine: Engine,
        tokens: Rows,
        row: Format,
        *,
        layer: int,
        experts: int,
        grad: bool,
        sizes: costs.Layer | None = None,
        by_expert: bool = True,
        few_picks: int = -1,
        repeatable: bool = False,
        again: bool = False,
        levelling: Levelling | None = None,
    ) -> "Call":
        """Count the picks. The pass that dispatches the `tokens` must follow.

        Args:
            row: The tokens' format before they were packed, since several widths pack alike.
            sizes: What chooses the chunks. None is one chunk, with no capacity.
            again: Whether it repeats a call, whose picks a trace has counted.
        """
        transport, interleaver, automatic = engine.transport, engine.interleaver, engine.automatic
        factor = engine.config.capacity_factor if sizes else None
        header = announce(engine, layer, grad, experts, row, waits=by_expert or not factor)
        # A collective would hold the caller's stream back behind the other micro-batch's rows.
        aside = interleaver.paired and transport.counts_by_collective
        request = Request(
            header,
            tokens,
            lambda most: automatic.choose(sizes, most).shares,
            automatic.most_chunks if sizes else 1,
            (engine.lanes if aside else engine.inline).between_nodes,
            interleaver.side,
            by_expert and not factor,
            factor,
            few_picks,
            repeatable=repeatable,
            levelling=levelling,
            least_capacity=_DECODING_PICKS
            * bool(factor and not (grad or capturing(engine.device))),
        )
        if schedulers.tracing.current is not None and not again:
            assert tokens.ids is not None
            schedulers.tracing.current.begin_call(Routed(engine, layer, tokens.ids, experts))
        if levelling and transport.spares:
            handle, request = transport.spares.begin(request)
        else:
            handle = transport.begin(request)
        one_turn = automatic.in_pairs and automatic.one_turn(sizes)
        if not one_turn:
            interleaver.give_way()
        transport.agree(handle, request)
        alone = automatic.choose(sizes, handle.most_tokens).alone
        return cls(engine, handle, alone, one_turn, request.channel, transport)

    def lanes(self) -> Lanes:
        """Streams cost the host time, so a pass that runs alone gets them only if it needs them."""
        engine = self.engine
        if engine.interleaver.paired or not self.alone:
            return engine.lanes
        both_ways = engine.transport.sends_and_receives_at_once(self.handle)
        return engine.partition.whole if both_ways else engine.inline


class Pass:
    """The frame of a pass's launch plans. As it is, it does nothing between its two exchanges."""

    exchange: Exchange
    #: With the class, it tells apart passes whose own work is lowered differently.
    key: Hashable = None
    shared_expert = weight_grads = False
    #: Whether it has spare experts. It is then opened and closed.
    levelled = False

    def run(
        self,
        call: Call,
        kind: Kind,
        tokens: Rows | None,
        back: Format | None,
        lanes: Lanes | None = None,
    ) -> None:
        """Queue a pass that sends the `tokens`, and brings rows of the format `back` home."""
        engine, handle = call.engine, call.handle
        transport, interleaver = engine.transport, engine.interleaver
        if call.transport is not transport:
            raise InputError(
                "this call's rows are gone, since tune or sweep has reconnected the runtime after "
                "a failure. Run its forward pass again"
            )
        header, channel = handle.header, call.channel
        if kind is not Kind.PLAN:
            row = back if tokens is None else Format.of(tokens, header.top_k)
            assert row is not None
            header, channel = header.then(kind, row), interleaver.side
            transport.health.begin(header)
        backward = kind >= Kind.BACKWARD_DISPATCH
        engine.ran_backward |= backward
        lanes, self._transport = lanes or call.lanes(), transport
        self.exchange = exchange = transport.open(handle, header, tokens, back, lanes, channel)
        if self.levelled:
            self.open(handle.placement)

        how = (
            backward,
            interleaver.paired,
            call.alone,
            call.one_turn,
            exchange.last.handle.sized,
        )
        key = (type(self), self.key, transport.key(exchange), lanes, how)
        program = engine.programs.get(key, self._lower, engine, *how)
        program.run(self, self._allocate, interleaver, header.layer)
        transport.finish(exchange)
        if self.levelled:
            self.close()

    def _allocate(self, send_again: Callable[[], None]) -> None:
        self._transport.allocate(self.exchange, send_again)
        self.allocate(self.exchange.last)

    def _lower(
        self,
        engine: Engine,
        backward: bool,
        paired: bool,
        alone: bool,
        one_turn: bool,
        sized: bool,
    ) -> Program:
        exchange, chunks = self.exchange, self.exchange.spec.chunks
        extras = {
            "shared": self.shared_expert,
            "weight_grads": self.weight_grads,
            "copies": self.levelled,
        }
        if paired:
            schedule = schedulers.side(chunks, backward=backward, one_turn=one_turn, **extras)
        elif alone:
            schedule = schedulers.serial(**extras)
        else:
            schedule = schedulers.chunked(chunks, **extras)
        return Program(
            schedule,
            exchange.lanes,
            partial(self.lower_step, engine.transport.lowering(exchange, FRAME.exchange)),
            reads_counts=not sized,
            backward=backward,
            paired=paired,
        )

    def lower_step(self, moving: Lowering, plan: Plan, step: Step) -> int:
        """Add a step's work, and say how many entries at its start wait for other ranks."""
        stream, waiting, first = self.exchange.lanes.compute, 0, len(plan.entries)
        if step.chunk is None:
            self.lower_whole(plan, stream, FRAME, step.phase)
        elif step.phase is Phase.EXPERTS:
            moving.acquire(plan, step.chunk)
            waiting = len(plan.entries) - first
            self.lower_chunk(plan, stream, FRAME, step.chunk)
            moving.publish(plan, step.chunk)
        else:
            on_the_link = {
                Phase.DISPATCH: moving.send,
                Phase.RECEIVE: moving.receive,
                Phase.COMBINE: moving.combine,
            }
            on_the_link[step.phase](plan, step.chunk)
        return waiting

    def open(self, placement: Placement) -> None:
        """Begin the copies' exchange."""

    def close(self) -> None:
        """End it."""

    def allocate(self, last: Exchange) -> None:
        """Make the tensors whose sizes follow from the routing. `last` is the experts' hop."""

    def lower_chunk(self, plan: Plan, stream: Stream, this: Any, chunk: int) -> None:
        """Add what turns a chunk's rows into its results. `this` is a `Ref` of the pass."""

    def lower_whole(self, plan: Plan, stream: Stream, this: Any, phase: Phase) -> None:
        """Add the shared expert, or the weight gradients."""
