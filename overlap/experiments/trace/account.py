"""Where one rank's time went: into computing, or into waiting for rows or for the host."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from overlap.runtime.engine import Engine
from overlap.schedulers import Span
from overlap.schedulers.tracing import COMM_TRACKS, OTHER


@dataclass(frozen=True)
class Account:
    """In milliseconds."""

    step: float
    #: By layer: the time in which nothing was computed, since rows were on their way.
    exposed: dict[int, float]
    host_wait: float
    #: The time in which any transfer ran.
    transfers: float
    #: The time in the program's own code, and in the experts.
    other_layers: float
    experts: float

    @property
    def exposed_total(self) -> float:
        """Of all layers."""
        return sum(self.exposed.values())


class _Cover:
    """The union of some spans."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._times, self._covered = [0.0], [0.0]
        for span in sorted(spans, key=lambda span: span.start):
            if span.end > (start := max(span.start, self._times[-1])):
                self._times += start, span.end
                self._covered += self.total, self.total + span.end - start

    @property
    def total(self) -> float:
        return self._covered[-1]

    def outside(self, starts: Sequence[float], ends: Sequence[float]) -> list[float]:
        """How much of each interval it leaves out."""
        before, after = (np.interp(at, self._times, self._covered) for at in (starts, ends))
        return (np.subtract(ends, starts) - (after - before)).clip(0).tolist()


def account(spans: Sequence[Span], *, sends: bool, gaps_are_the_hosts: bool) -> Account:
    """A gap is a time in which no track has a span.

    Args:
        sends: Whether there are other ranks, real or mirrored.
        gaps_are_the_hosts: Otherwise a gap counts as a part of the transfer that follows it.
    """
    moving = sorted((s for s in spans if s.track in COMM_TRACKS), key=lambda span: span.start)
    computing = [span for span in spans if span.track not in COMM_TRACKS]
    step, computed = max((span.end for span in spans), default=0.0), _Cover(computing)

    starts, ends = [], [0.0]
    for span in moving:  # where two run at once, the earlier one counts
        starts.append(max(span.start, ends[-1]) if gaps_are_the_hosts else ends[-1])
        ends.append(max(span.end, ends[-1]))
    exposed: dict[int, float] = defaultdict(float)
    for span, ms in zip(moving, computed.outside(starts, ends[1:]), strict=True):
        if sends and span.layer is not None:
            exposed[span.layer] += ms

    # While one stream waits for the host, another may have work.
    at_work = _Cover(span._replace(start=span.start + span.host_wait) for span in computing)
    host_wait = computed.total - at_work.total + gaps_are_the_hosts * (step - _Cover(spans).total)
    return Account(
        step,
        dict(exposed),
        max(0.0, host_wait),
        _Cover(moving).total * sends,
        _Cover(span for span in computing if span.track == OTHER).total,
        _Cover(span for span in computing if span.track != OTHER).total,
    )


def account_on(engine: Engine, spans: Sequence[Span]) -> Account:
    """In a gap, a real rank may be waiting for the others' counts, and a CPU is routing rows."""
    alone_on_gpu = engine.device.type == "cuda" and engine.ep_size == 1
    return account(spans, sends=engine.transport.ranks > 1, gaps_are_the_hosts=alone_on_gpu)
