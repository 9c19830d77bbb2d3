"""Lowers a schedule to launch plans, and replays them."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from overlap._torch_private import profiling
from overlap.cuda import Event, Plan, Stream
from overlap.cuda.plan import Call, make_calls
from overlap.schedulers import tracing
from overlap.schedulers.interleaver import Interleaver
from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.sm_partition import Lanes

Lower = Callable[[Plan, Step], int | None]


@dataclass
class _Segment:
    """What the host can queue in one go, and what it does before."""

    plan: Plan
    gives_way: bool = False
    allocates: bool = False
    #: Each step that has any work: its entries in the plan, and its streams.
    steps: list[tuple[Step, slice, list[Stream]]] = field(default_factory=list)
    #: The streams that wait for the caller's, and the event that they wait for.
    following: list[Stream] = field(default_factory=list)
    caller_event: Event | None = None


def _distinct(streams: Iterable[Stream]) -> list[Stream]:
    return list({id(stream.queue): stream for stream in streams}.values())


class Program:
    """One pass's schedule as launch plans. `lower(plan, step)` adds a step's own work.

    If that begins by waiting for other ranks, `lower` returns how many entries the waiting takes.
    A trace leaves them out of the step's span.

    A new plan starts where the turn passes to another micro-batch, and at the `ALLOCATE` step if
    the pass `reads_counts`. In each, the lanes start after all that the caller's stream has queued,
    and that stream continues after the last one ends, even on an error. So tensors that are
    allocated on it, and held until `run` returns, need no further care.

    A `paired` pass gives way once more before the caller's stream waits for it. If it has taken
    several turns, that stream then also waits for the other side's experts, since dense layers
    would only compete with them for SMs, but not for its traffic.
    """

    def __init__(
        self,
        schedule: Schedule,
        lanes: Lanes,
        lower: Lower,
        *,
        reads_counts: bool = False,
        backward: bool = False,
        paired: bool = False,
    ) -> None:
        self._lanes, self._backward, self._device = lanes, backward, lanes.compute.device
        self._caller = Stream.of_caller(self._device)
        self._segments = [_Segment(Plan(self._device), allocates=not reads_counts)]
        awaited = {position for step in schedule for position in step.after}
        ends: dict[int, list[tuple[Stream, Event]]] = {}
        for position, step in enumerate(schedule):
            gives_way = position > 0 and step.turn != schedule[position - 1].turn
            allocates = reads_counts and step.phase is Phase.ALLOCATE
            if gives_way or allocates:
                self._segments.append(_Segment(Plan(self._device), gives_way, allocates))
            if step.phase is not Phase.ALLOCATE:
                after = [end for earlier in step.after for end in ends[earlier]]
                streams = self._add(step, lower, after)
                plan, marked = self._segments[-1].plan, streams if position in awaited else ()
                ends[position] = [(stream, plan.record(stream)) for stream in marked]
                if not streams:  # a step with no work still orders those on either side of it
                    ends[position] = after
        self._join(paired, in_turns=schedule[-1].turn > 0)

    def _add(self, step: Step, lower: Lower, after: list[tuple[Stream, Event]]) -> list[Stream]:
        """Only the streams that a step turns out to use wait for anything. Returns those."""
        segment = self._segments[-1]
        plan, first = segment.plan, len(segment.plan.entries)
        waiting = lower(plan, step) or 0
        work = plan.entries[first:]
        del plan.entries[first:]
        used = _distinct(stream for stream, _ in work)
        queues = [stream for stream in used if stream.queue is not None]
        for stream in queues:
            self._follow_caller(segment, stream)
            for other, event in after:
                if other.queue is not stream.queue:
                    plan.wait(stream, event)
        if work:
            start = len(plan.entries)
            segment.steps.append((step, slice(start + waiting, start + len(work)), used))
        plan.entries += work
        return queues

    def _follow_caller(self, segment: _Segment, stream: Stream) -> None:
        if all(stream.queue is not other.queue for other in segment.following):
            segment.caller_event = segment.caller_event or segment.plan.record(self._caller)
            segment.plan.wait(stream, segment.caller_event)
            segment.following.append(stream)

    def _join(self, paired: bool, *, in_turns: bool) -> None:
        plan = self._segments[-1].plan
        used = _distinct(stream for segment in self._segments for stream in segment.following)
        ends = [plan.record(stream) for stream in used]
        if paired:
            plan = Plan(self._device)
            self._segments.append(_Segment(plan, gives_way=True))
        if in_turns:
            plan.follow(self._caller, self._lanes.compute)
        for event in ends:
            plan.wait(self._caller, event)

    def run(
        self,
        frame: Any,
        allocate: Callable[[Callable[[], None]], None],
        interleaver: Interleaver,
        layer: int = -1,
    ) -> None:
        """Queue the pass. `allocate` gets a function that queues the steps before it once more."""
        trace, last = tracing.current, self._segments[0]
        observed = trace is not None or profiling()
        try:
            for segment in self._segments:
                if segment.gives_way:
                    interleaver.give_way()
                if trace is not None:
                    trace.enter_layer()
                    trace.paired |= segment.gives_way
                if segment.allocates:
                    allocate(partial(last.plan.run, frame))
                queue = partial(self._observe, segment, layer) if observed else None
                segment.plan.run(frame, queue)
                last = segment
        except BaseException:
            self._lanes.join_caller()
            raise
        if trace is not None:
            trace.leave_layer()

    def _observe(self, segment: _Segment, layer: int, calls: list[Call]) -> None:
        """Name each step for `torch.profiler`, and through it NVTX, and time it for a trace."""
        done, trace = 0, tracing.current
        for step, entries, streams in segment.steps:
            make_calls(calls[done : entries.start])
            name, done = step.name(self._backward), entries.stop
            timed = (
                trace.step(name, layer, step.lane, streams, self._lanes) if trace else nullcontext()
            )
            with torch.profiler.record_function(f"overlap: {name}"), timed:
                make_calls(calls[entries])
        make_calls(calls[done:])
