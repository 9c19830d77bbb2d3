"""What an experiment times. The search, the results and the report know only this interface."""

import statistics
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from overlap.config import BenchConfig
from overlap.experiments import timeline
from overlap.experiments.bench.table import Timing
from overlap.experiments.bench.timing import Variant
from overlap.experiments.trace.account import account_on
from overlap.runtime import Runtime
from overlap.schedulers import Span

#: How many serial steps are traced to find the share of their transfers.
_TRACES = 3


class Stretch(NamedTuple):
    """A part of a step inside which any transfer could run beside any of the maths."""

    #: Its shares of the step's maths and of its bytes.
    maths: float = 1.0
    traffic: float = 1.0


class Subject(ABC):
    """A step on a runtime. Every rank makes the same calls, under the settings that each names."""

    #: For the report.
    kind: ClassVar[str]

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._compute_share = 1.0

    @abstractmethod
    def step(self) -> object:
        """Run it once."""

    def expect(self) -> None:  # noqa: B027
        """Under the serial schedule: note the results that `check` compares with."""

    @abstractmethod
    def check(self) -> None:
        """Under a candidate's settings: run the step, and raise if it fails or is wrong."""

    def recover(self) -> None:  # noqa: B027
        """Clear up after a step that has raised."""

    def take_baselines(self, bench: BenchConfig) -> None:
        """Under the serial schedule, once for each link: measure what no knob changes.

        Nothing overlaps then, so the step less its transfers is its maths.
        """
        engine, shares = self.runtime.engine, []
        for _ in range(_TRACES):
            found = account_on(engine, timeline.of(self.step, self.runtime))
            shares.append(1 - found.exposed_total / found.step)
        self._compute_share = max(engine.group.gather(statistics.median(shares), "compare traces"))

    def parts(self) -> dict[str, Variant]:
        """Under a point's settings: what else is timed in turn with the step."""
        return {}

    def figures(self, times: dict[str, Timing]) -> dict[str, Any]:
        """The point's `times`, which must now have `compute`, and any other fields of a result."""
        return {"times": times | {"compute": times["serial"].scaled(self._compute_share)}}

    def stretches(self, spans: list[Span]) -> list[Stretch]:
        """For the bound. Paired micro-batches may hide any transfer behind any maths."""
        return [Stretch()]
