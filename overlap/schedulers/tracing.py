"""When each step really ran, on which stream."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from overlap.cuda import Stream
from overlap.sm_partition import Lane, Lanes

Mark = torch.cuda.Event | float
#: The track of all that the program itself queues between our layers.
OTHER = "other layers"
_COMM_TRACKS = ("comm", "comm: receive", "comm: network")


class Span(NamedTuple):
    """In milliseconds from the start of the trace. A transfer includes its waits for peers."""

    track: str
    name: str
    start: float
    end: float


def _mark(stream: Stream) -> Mark:
    stream = stream.resolved()
    if stream.queue is None:
        return time.perf_counter() * 1e3
    return stream.queue.record_event(torch.cuda.Event(enable_timing=True))


def _track(lane: Lane, stream: Stream, lanes: Lanes) -> str:
    if lane is Lane.COMPUTE:
        return lane.value
    tracks = zip(_COMM_TRACKS, lanes.streams(lane), strict=False)
    return next(track for track, one in tracks if one.queue is stream.queue)


class Trace:
    """Is told of every step that runs in its `recording` context."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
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
    def step(self, name: str, lane: Lane, streams: list[Stream], lanes: Lanes) -> Iterator[None]:
        """Surrounds the queueing of a step's work on these streams."""
        starts = list(map(_mark, streams))
        yield
        for start, stream in zip(starts, streams, strict=True):
            self._marks.append((_track(lane, stream, lanes), name, start, _mark(stream)))

    def spans(self) -> list[Span]:
        """Waits for the device."""

        def since(mark: Mark) -> float:
            if isinstance(mark, float):
                assert isinstance(self._origin, float)
                return mark - self._origin
            mark.synchronize()
            return self._origin.elapsed_time(mark)  # type: ignore[union-attr]

        return [Span(track, name, since(a), since(b)) for track, name, a, b in self._marks]


#: The trace that is being recorded. It is the process's, since backward has threads of its own.
current: Trace | None = None


@contextmanager
def recording(device: torch.device) -> Iterator[Trace]:
    """Trace all that runs in this context."""
    global current
    current = trace = Trace(device)
    try:
        yield trace
        trace.enter_layer()
    finally:
        current = None
