"""When each step really ran, on which stream."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from overlap.cuda import Stream
from overlap.errors import InputError
from overlap.sm_partition import Lane, Lanes

#: The track of all that the program itself queues between our layers.
OTHER = "other layers"
COMM_TRACKS = ("comm", "comm: receive", "comm: copies", "comm: inward copies", "comm: network")


class Span(NamedTuple):
    """In milliseconds from the start of the trace. A transfer includes its waits for peers."""

    track: str
    name: str
    start: float
    end: float
    #: The layer's number as in a call header, or None for the program's own work.
    layer: int | None = None
    #: For about how much of it the device had nothing to do, since the host was behind.
    host_wait: float = 0.0


class Routed(NamedTuple):
    """A call's picks."""

    #: The engine that ran it.
    owner: Any
    layer: int
    ids: torch.Tensor
    experts: int


class Mark(NamedTuple):
    """A point in a stream's work."""

    #: When the host queued it, and the processor time that the process had used by then, in ms.
    queued: float
    used: float
    #: None on a CPU, where work is done when it is issued.
    event: torch.cuda.Event | None


def _mark(stream: Stream) -> Mark:
    queue = stream.resolved().queue
    event = None if queue is None else queue.record_event(torch.cuda.Event(enable_timing=True))
    return Mark(time.perf_counter() * 1e3, time.process_time() * 1e3, event)


def starved(start: float, end: float, queued: float) -> float:
    """For how long a GPU waited in a span, of which the host `queued` the end at that time.

    It can only have waited until then. The work that it still had at that time shows that it was
    not idle all along, so as much again is taken off. This is an estimate: events see no kernels.
    """
    return min(max(0.0, (queued - start) - (end - queued)), end - start)


def _track(lane: Lane, stream: Stream, lanes: Lanes) -> str:
    if lane is Lane.COMPUTE:
        return lane.value
    tracks = zip(COMM_TRACKS, lanes.streams(lane), strict=False)
    return next(track for track, one in tracks if one.queue is stream.queue)


class Trace:
    """Is told of every step that runs in its `recording` context."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[str, str, Mark, Mark, int | None]] = []
        self.calls: list[Routed] = []
        #: Whether any pass has run beside another micro-batch's.
        self.paired = False
        self._origin = _mark(Stream.current(device))
        self._left: Mark | None = self._origin

    def enter_layer(self) -> None:
        """The caller's stream has come to the end of the program's own work."""
        if self._left is not None:
            now = _mark(Stream.current(self._device))
            self._marks.append((OTHER, OTHER, self._left, now, None))
        self._left = None

    def begin_call(self, call: Routed) -> None:
        """The same at the start of a call. Its caller may use the ids' memory again."""
        self.enter_layer()
        self.calls.append(call._replace(ids=call.ids.clone()))

    def leave_layer(self) -> None:
        """The program's own work goes on, or the other side of a pair begins with it."""
        if self._left is None:
            self._left = _mark(Stream.current(self._device))

    @contextmanager
    def step(
        self, name: str, layer: int, lane: Lane, streams: list[Stream], lanes: Lanes
    ) -> Iterator[None]:
        """Surrounds the queueing of a step's work on these streams."""
        starts = list(map(_mark, streams))
        yield
        for start, stream in zip(starts, streams, strict=True):
            self._marks.append((_track(lane, stream, lanes), name, start, _mark(stream), layer))

    def spans(self) -> list[Span]:
        """Waits for the device."""
        origin, first = self._origin, self._origin.event
        if first is None:  # only the program's own code can sleep, or wait for its data
            return [
                Span(track, name, a.queued - origin.queued, b.queued - origin.queued, layer,
                     max(0.0, (b.queued - a.queued) - (b.used - a.used)) * (track == OTHER))
                for track, name, a, b, layer in self._marks
            ]  # fmt: skip

        def reached(mark: Mark) -> float:
            assert mark.event is not None
            mark.event.synchronize()
            return first.elapsed_time(mark.event)

        times = [(reached(a), reached(b)) for _, _, a, b, _ in self._marks]
        # An idle stream reaches a mark when the host queues it, which ties the two clocks.
        caller = Stream.current(self._device)
        caller.synchronize()
        now = _mark(caller)
        zero = now.queued - reached(now)
        return [
            Span(track, name, start, end, layer, starved(start, end, b.queued - zero))
            for (track, name, _, b, layer), (start, end) in zip(self._marks, times, strict=True)
        ]


#: The trace that is being recorded. It is the process's, since backward has threads of its own.
current: Trace | None = None


@contextmanager
def recording(device: torch.device) -> Iterator[Trace]:
    """Trace all that runs in this context."""
    global current
    if current is not None:
        raise InputError("a trace is being recorded already, and traces cannot be nested")
    current = trace = Trace(device)
    try:
        yield trace
        trace.enter_layer()
    finally:
        current = None
