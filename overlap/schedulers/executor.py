"""Issues a schedule onto the lanes."""

from collections.abc import Callable, Mapping

import torch

from overlap.cuda import Stream
from overlap.schedulers.schedule import Phase, Schedule
from overlap.sm_partition import Lane, Lanes


def execute(schedule: Schedule, lanes: Lanes, work: Mapping[Phase, Callable[..., None]]) -> None:
    """Call `work[phase](chunk)` for each step; it queues its kernels on the step's lane.

    The lanes start after all that the caller's stream has queued, and that stream continues after
    they end, even on an error. So tensors that were allocated before this call, and are held until
    it returns, need no further care. The host does not wait.
    """
    caller = Stream.current(lanes.compute.device)
    streams = {
        lane: [stream for stream in lanes.streams(lane) if stream.queue != caller.queue]
        for lane in Lane
    }
    others = [stream for lane in Lane for stream in streams[lane]]
    awaited = {position for step in schedule for position in step.after}
    done: dict[int, list[torch.cuda.Event | None]] = {}

    def wait_for(events: list[torch.cuda.Event | None], waiting: list[Stream]) -> None:
        for stream in waiting:
            for event in events:
                stream.wait(event)

    if others:
        wait_for([caller.record()], others)
    try:
        for position, step in enumerate(schedule):
            for earlier in step.after if others else ():
                wait_for(done[earlier], list(lanes.streams(step.lane)))
            work[step.phase](*(() if step.chunk is None else (step.chunk,)))
            if others and position in awaited:
                done[position] = [stream.record() for stream in lanes.streams(step.lane)]
    finally:
        wait_for([stream.record() for stream in others], [caller])
