"""Issues a schedule onto the lanes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch

from overlap._torch_private import profiling
from overlap.cuda import Stream
from overlap.schedulers import tracing
from overlap.schedulers.interleaver import Interleaver
from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.sm_partition import Lane, Lanes

_UNOBSERVED = nullcontext()


def execute(
    schedule: Schedule,
    lanes: Lanes,
    work: Mapping[Phase, Callable[..., None]],
    turns: Interleaver | None = None,
    *,
    backward: bool = False,
) -> None:
    """Call `work[phase](chunk)` for each step; it queues its kernels on the step's lane.

    The lanes start after all that the caller's stream has queued, and that stream continues after
    they end, even on an error. So tensors that were allocated before this call, and are held until
    it returns, need no further care. The host does not wait.

    With `turns`, the other side runs between the schedule's turns and after the last. The caller's
    stream then waits for that side's experts too, since dense layers would only compete with them
    for SMs, but not for its traffic. `backward` only names the steps.
    """
    others = lanes.apart_from_caller()
    awaited = {position for step in schedule for position in step.after}
    done: dict[int, list[torch.cuda.Event | None]] = {}
    turn, trace = schedule[0].turn, tracing.current
    observed = trace is not None or profiling()

    def begin_turn() -> None:
        if trace is not None:
            trace.enter_layer()
        lanes.follow_caller()

    begin_turn()
    try:
        for position, step in enumerate(schedule):
            if turns and step.turn != turn:
                turn = step.turn
                turns.give_way()
                begin_turn()
            for earlier in step.after if others else ():
                for stream in lanes.streams(step.lane):
                    for event in done[earlier]:
                        stream.wait(event)
            with _observe(step, lanes, backward) if observed else _UNOBSERVED:
                work[step.phase](*(() if step.chunk is None else (step.chunk,)))
            if others and position in awaited:
                done[position] = [stream.record() for stream in lanes.streams(step.lane)]
    except BaseException:
        _join(lanes, [stream.record() for stream in others])
        raise

    ends = [stream.record() for stream in others]
    try:
        if turns and turns.paired:
            turns.give_way()
            if trace is not None:
                trace.enter_layer()
            ends += [stream.record() for stream in lanes.streams(Lane.COMPUTE)]
    finally:
        _join(lanes, ends)
    if trace is not None:
        trace.leave_layer()


@contextmanager
def _observe(step: Step, lanes: Lanes, backward: bool) -> Iterator[None]:
    """Name the step for `torch.profiler`, which passes it on to NVTX, and time it for a trace."""
    timed = tracing.current.step(step, lanes, backward) if tracing.current else _UNOBSERVED
    with torch.profiler.record_function(f"overlap: {step.name(backward)}"), timed:
        yield


def _join(lanes: Lanes, ends: list[torch.cuda.Event | None]) -> None:
    caller = Stream.current(lanes.compute.device)
    for event in ends:
        caller.wait(event)
