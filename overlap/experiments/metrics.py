"""`metrics.jsonl`, a training run's log."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from overlap import files


@dataclass(frozen=True)
class Metrics:
    """One line. The figures are for the global batch."""

    step: int
    loss: float
    grad_norm: float
    tokens_per_second: float


def append(path: Path, metrics: Metrics) -> None:
    """Add a step. JSON has no NaN, so what is not finite becomes null."""
    line = {key: value if math.isfinite(value) else None for key, value in asdict(metrics).items()}
    files.append_line(path, json.dumps(line))


def rewind(path: Path, step: int) -> None:
    """Cut off the lines after `step`. It is done in place, and so needs no room on the disk."""
    with files.naming(path), path.open("a+b") as file:
        file.seek(0)
        position = end = 0
        for line in file:
            position += len(line)
            with suppress(ValueError, KeyError, TypeError):  # a line that a kill has cut short
                end = position if json.loads(line)["step"] <= step else end
        file.truncate(end)
