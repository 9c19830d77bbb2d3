"""A sweep's points on disk.

`points.jsonl` only grows. A point gets a line when it starts, so that one which ends the process
can be told, and another when it has ended. `results.csv` is made from the latest of those.
"""

import csv
import io
import json
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from overlap.errors import ConfigError
from overlap.experiments.bench.table import Timing, hidden_share
from overlap.experiments.loads import Balance
from overlap.files import append_line, replace_file
from overlap.schedulers import Span

FORMAT_VERSION = 1
#: A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


class Result(BaseModel):
    """One point. It has an `error`, or `times`, or is still running."""

    version: int = FORMAT_VERSION
    #: Stands for the config, the card, the number of ranks and a routing trace's picks.
    key: str
    sweep: dict[str, Any]
    config: dict[str, Any]
    #: The card, the versions, the SMs granted and the link.
    setting: dict[str, Any] = {}
    #: Of `overlapped`, `serial`, `compute`, the `transfers` alone and the `experts` on their lane.
    times: dict[str, Timing] = {}
    pytorch_ms: float | None = None
    link_gb_s: float | None = None
    #: Across mirrored nodes: the share of the transfers' time that the busier link needs.
    link_busy: float | None = None
    gemm_tflop_s: float | None = None
    #: What was timed: our `layer`, `blocks` of it, a named `model`, or the user's `step`.
    subject: str = "layer"
    #: In the timeline, which is rank 0's. None if nothing is sent.
    exposed_ms: float | None = None
    #: What no schedule could beat, if the link has a stated rate.
    bound_ms: float | None = None
    #: The ranks' picks in the timeline's step. A mirror's ranks all route like the real one.
    loads: Balance | None = None
    timeline: list[Span] = []
    error: str | None = None

    @property
    def step(self) -> Timing:
        """The product's time."""
        return self.times["overlapped"]

    @property
    def speed_up(self) -> float:
        """Over serial."""
        return self.times["serial"].median / self.step.median

    @property
    def sends(self) -> bool:
        """Whether there were other ranks, real or mirrored."""
        return self.link_gb_s is not None or self.exposed_ms is not None

    @property
    def hidden(self) -> float | None:
        """None if the traffic takes no time that could be told from the noise."""
        if not self.sends or not self.times["compute"].beats(self.times["serial"]):
            return None
        return hidden_share(self.times, "overlapped")

    def is_whole(self) -> bool:
        """Whether a measured point has all that the table and the report read."""
        return (
            {"overlapped", "serial", "compute"} <= self.times.keys()
            and all(0 < ms < math.inf for timing in self.times.values() for ms in astuple(timing))
            and all(isinstance(self.setting.get(k), int) for k in ("comm_sms", "compute_sms"))
        )

    def row(self) -> dict[str, Any]:
        """Its line in the table."""
        figures: dict[str, float | None] = {}
        if self.times:
            figures = {"step_ms": self.step.median, "step_ms_low": self.step.low}
            figures |= {"step_ms_high": self.step.high}
            figures |= {f"{name}_ms": self.times[name].median for name in ("serial", "compute")}
            figures |= {"pytorch_ms": self.pytorch_ms, "speed_up": self.speed_up}
            figures |= {"hidden": self.hidden, "link_gb_s": self.link_gb_s}
            figures |= {"gemm_tflop_s": self.gemm_tflop_s}
            figures |= {"exposed_ms": self.exposed_ms, "bound_ms": self.bound_ms}
            figures |= {"imbalance": self.loads.imbalance if self.loads else None}
            figures |= {"link_busy": self.link_busy}
        return {**self.sweep, **figures, **self.setting, "error": self.error}


class Log:
    """The `points.jsonl` of a folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "points.jsonl"
        self.ended: dict[str, Result] = {}
        #: How often each point has started since it last ended.
        self.unfinished: Counter[str] = Counter()
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        damaged = []
        for number, line in enumerate(lines, 1):
            if result := self._parse(line):
                self.note(result)
            elif line.strip():
                damaged.append(number)
        if damaged:
            warnings.warn(
                f"{self._path}: {len(damaged)} line(s) are damaged, from line {damaged[0]} on. "
                "Any point that has no other line is measured again",
                stacklevel=1,
            )

    def _parse(self, line: bytes) -> Result | None:
        try:
            version = json.loads(line)["version"]
            result = Result.model_validate_json(line) if version == FORMAT_VERSION else None
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConfigError(f"{self._path} has version {version}, not {FORMAT_VERSION}")
        return result if result and (not result.times or result.is_whole()) else None

    def note(self, result: Result) -> None:
        """Take a line into account without writing it."""
        self.unfinished[result.key] += 1
        if result.times or result.error:
            self.ended[result.key], self.unfinished[result.key] = result, 0

    def add(self, result: Result) -> None:
        """Append a line."""
        append_line(self._path, result.model_dump_json())
        self.note(result)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "'" + value if isinstance(value, str) and value.startswith(_FORMULA) else value


def write_csv(path: Path, results: Sequence[Result]) -> None:
    """A column for each swept key, and then the figures."""
    rows, text = [result.row() for result in results], io.StringIO()
    columns = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    writer = csv.DictWriter(text, list(columns))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    replace_file(path, text.getvalue())
