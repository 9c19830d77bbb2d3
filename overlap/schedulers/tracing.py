"""When each step really ran, on which stream."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from overlap.cuda import Stream
from overlap.schedulers.schedule import Phase, Step
from overlap.sm_partition import Lane, Lanes

Mark = torch.cuda.Event | float
#: The track of all that the program itself queues between our layers.
OTHER = "other layers"
_RECEIVE = "comm: receive"
_COMM_TRACKS = ("comm", _RECEIVE, "comm: network")
#: A stream that had nothing to do in a step still takes about this long to pass its two marks.
_IDLE_MS = 0.01


class Span(NamedTuple):
    """In milliseconds from the start of the trace. A transfer includes its waits for peers."""

    track: str
    name: str
    start: float
    end: float


def _mark(stream: Stream) -> Mark:
    if stream.queue is None:
        return time.perf_counter() * 1e3
    return stream.queue.record_event(torch.cuda.Event(enable_timing=True))


class Trace:
    """Is told of every step that runs in its `recording` context."""

    def __init__(self, device: torch.device, idle: Collection[str]) -> None:
        self._device, self._idle = device, idle
        self._marks: list[tuple[str, str, Mark, Mark]] = []
        self._origin = _mark(Stream.current(device))
        self._left: Mark | None = self._origin

    def enter_layer(self) -> None:
        """The caller's stream has come to the end of the program's own work."""
        if self._left is not None:
            self._marks.append((OTHER, OTHER, self._left, _mark(Stream.current(self._device))))
        self._left = None

    def leave_layer(self) -> None:
        """The program's own work goes on, or the other side of a pair begins with it."""
        if self._left is None:
            self._left = _mark(Stream.current(self._device))

    @contextmanager
    def step(self, step: Step, lanes: Lanes, backward: bool) -> Iterator[None]:
        """Surrounds the queueing of a step."""
        streams = lanes.streams(step.lane)[: None if lanes.compute.queue else 1]
        tracks = _COMM_TRACKS if step.lane is Lane.COMM else (Lane.COMPUTE.value,)
        starts = list(map(_mark, streams))
        yield
        for track, start, stream in zip(tracks, starts, streams, strict=False):
            if track not in self._idle:
                self._marks.append((track, step.name(backward), start, _mark(stream)))

    @contextmanager
    def plan(self, lanes: Lanes) -> Iterator[None]:
        """Surrounds a call's planning, during which its first rows may leave."""
        self.enter_layer()
        lanes.follow_caller()
        start = _mark(lanes.send)
        yield
        first = Step(Lane.COMM, Phase.DISPATCH, 0).name(False)
        self._marks.append((_COMM_TRACKS[0], first, start, _mark(lanes.send)))

    def spans(self) -> list[Span]:
        """Waits for the device."""

        def since(mark: Mark) -> float:
            if isinstance(mark, float):
                assert isinstance(self._origin, float)
                return mark - self._origin
            mark.synchronize()
            return self._origin.elapsed_time(mark)  # type: ignore[union-attr]

        spans = (Span(track, name, since(a), since(b)) for track, name, a, b in self._marks)
        return [span for span in spans if span.end - span.start > _IDLE_MS]


#: The trace that is being recorded. It is the process's, since backward has threads of its own.
current: Trace | None = None


@contextmanager
def recording(device: torch.device, receives: bool) -> Iterator[Trace]:
    """Trace all that runs in this context.

    `receives` is whether the receiving stream is used: an idle one's marks would time the host.
    """
    global current
    current = trace = Trace(device, () if receives else (_RECEIVE,))
    try:
        yield trace
        trace.enter_layer()
    finally:
        current = None
