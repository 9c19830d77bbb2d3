"""One pass of a call, forward or backward: its dispatch, its combine and its schedule."""

from collections.abc import Callable
from dataclasses import replace

import torch

from overlap.a2a import Combine, Exchange, Rows
from overlap.cuda import Stream
from overlap.runtime.engine import Call
from overlap.schedulers import Phase, execute

_EXCHANGES = {
    False: (Exchange.FORWARD_DISPATCH, Exchange.FORWARD_COMBINE),
    True: (Exchange.BACKWARD_DISPATCH, Exchange.BACKWARD_COMBINE),
}


class Pass:
    """Beside another micro-batch, it holds the inbox and the outbox only while it has to.

    The schedules never make a side wait for a box. That happens when the two are out of phase, as
    under recomputation. A side takes the inbox before the outbox, so they cannot deadlock.
    """

    def __init__(self, call: Call, tokens: Rows, *, backward: bool) -> None:
        self._call, self._backward, self._like = call, backward, tokens.x
        self._turns, self.lanes = call.engine.turns, call.lanes(tokens)
        self._last = len(call.plan.chunks) - 1
        self._turns.take("inbox")
        self._dispatch = call.dispatch(_EXCHANGES[backward][0], self.lanes, tokens)
        arrived = self._dispatch.rows
        #: The rows that this rank receives, as the experts take them.
        self.rows = replace(arrived, x=call.codec.room(arrived.x, tokens.x))
        self._collected: torch.cuda.Event | None = None
        self._combine = None if self._turns.paired else self._begin_combine()

    def _begin_combine(self) -> Combine:
        self._turns.take("outbox")
        return self._call.combine(_EXCHANGES[self._backward][1], self.lanes, self._like)

    def run(
        self,
        experts: Callable[[int, Rows], None],
        shared: Callable[[], None] | None,
        weight_grads: Callable[[], None] | None = None,
    ) -> Rows:
        """Returns the tokens' sums. `experts` is given a chunk and where its results go."""

        def compute(chunk: int) -> None:
            if self._combine is None:
                self._combine = self._begin_combine()
                self.lanes.follow_caller()  # whose stream its tensors were allocated on
            self._dispatch.collect(chunk)
            span = self._call.plan.chunks[chunk].rows
            self._call.codec.arrive(self.lanes.compute, self._dispatch.rows.x, self.rows.x, span)
            experts(chunk, self._combine.reserve(chunk))
            self._combine.offer(chunk)
            if chunk == self._last:
                self._turns.release("inbox")
                self._collected = self.lanes.compute.record() if self._turns.paired else None

        def combine(chunk: int) -> None:
            assert self._combine is not None
            self._combine.move(chunk)
            if chunk == self._last:
                self._turns.release("outbox")
                if self._turns.paired:  # so that the other side can reuse the dispatch's scratch
                    Stream.current(self._like.device).wait(self._collected)
                    del self._dispatch

        work: dict[Phase, Callable[..., None] | None] = {
            Phase.DISPATCH: lambda chunk: self._dispatch.move(chunk),
            Phase.EXPERTS: compute,
            Phase.COMBINE: combine,
            Phase.SHARED_EXPERT: shared,
            Phase.WEIGHT_GRADS: weight_grads,
        }
        schedule = self._call.engine.schedule(
            self._call,
            backward=self._backward,
            shared=bool(shared),
            weight_grads=bool(weight_grads),
        )
        given = {phase: call for phase, call in work.items() if call}
        execute(schedule, self.lanes, given, self._turns, backward=self._backward)
        assert self._combine is not None
        return self._combine.result
