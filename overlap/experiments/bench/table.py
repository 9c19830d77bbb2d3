"""What a benchmark reports."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Self

from overlap.schedulers import Span


@dataclass(frozen=True)
class Timing:
    """The milliseconds of one run: the median over the rounds, and their range."""

    median: float
    low: float
    high: float
    #: The same without the fastest and the slowest fifth of the rounds.
    usual_low: float
    usual_high: float

    @classmethod
    def of(cls, rounds: Sequence[float]) -> Self:
        """From each round's time."""
        times, odd = sorted(rounds), len(rounds) // 5
        return cls(statistics.median(times), times[0], times[-1], times[odd], times[-1 - odd])

    def beats(self, other: "Timing", factor: float = 1) -> bool:
        """Whether it is faster beyond the noise, even when it is multiplied by `factor`."""
        return self.usual_high * factor < other.usual_low

    def scaled(self, factor: float) -> Self:
        """That of a run which takes `factor` times as long."""
        return type(self)(*(ms * factor for ms in astuple(self)))

    def per_second(self, amount: float) -> float:
        """The rate at which a run gets through `amount`."""
        return amount / self.median * 1e3


def hidden_share(times: Mapping[str, Timing], variant: str) -> float:
    """How much of the traffic, which is serial's time beyond compute's, the variant hides."""
    serial = times["serial"].median
    return (serial - times[variant].median) / (serial - times["compute"].median)


@dataclass(frozen=True)
class Row:
    """A variant, with the figures that follow from its time."""

    name: str
    ms: Timing
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """Variants that were timed together."""

    name: str
    title: str
    rows: list[Row]
    #: Figures that compare the rows.
    summary: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: One more step of the product, traced on this rank.
    timeline: list[Span] = field(default_factory=list)
