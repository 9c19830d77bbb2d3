"""A sweep's results as a table, and as one self-contained page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from overlap import config_file
from overlap.config import Config
from overlap.experiments.sweep import prediction, recommendation
from overlap.experiments.sweep.results import Result

_FIGURES = ("SMs", "ms", "range", "speed-up", "hidden", "GB/s", "TFLOP/s", "vs serial")


@dataclass(frozen=True)
class Line:
    """A failed point has only its settings as cells."""

    cells: list[str]
    error: str | None
    chosen: bool


@dataclass(frozen=True)
class Grid:
    """The same for the terminal and the page."""

    columns: list[str]
    rows: list[Line]


def _figures(result: Result) -> list[str]:
    def rate(value: float | None) -> str:
        return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    return [
        f"{result.setting['comm_sms']} + {result.setting['compute_sms']}"
        * bool(result.setting["compute_sms"]),
        f"{result.step.median:.2f}",
        f"{result.step.low:.2f}-{result.step.high:.2f}",
        f"{result.speed_up:.2f}",
        "" if result.hidden is None else f"{result.hidden:.0%}",
        rate(result.link_gb_s),
        rate(result.gemm_tflop_s),
        recommendation.against_serial(result),
    ]


def grid(results: Sequence[Result], choice: Result | None) -> Grid:
    """Of one workload's points."""
    keys = [key.removeprefix("runtime.") for key in recommendation.knobs(results[0])]
    rows = [
        Line(
            [
                *map(str, recommendation.knobs(result).values()),
                *(_figures(result) if result.times else ()),
            ],
            result.error,
            result is choice,
        )
        for result in results
    ]
    return Grid([*keys, *_FIGURES], rows)


def caveats(results: Sequence[Result]) -> list[str]:
    """Each once."""
    return list(
        dict.fromkeys(note for r in results if r.times for note in recommendation.caveats(r))
    )


def page(config: Config, results: Sequence[Result], planned: int) -> str:
    """The HTML."""
    from overlap.experiments.sweep import plots  # matplotlib takes a second to import

    parts: list[dict[str, Any]] = []
    for title, points in recommendation.by_workload(results).items():
        found, measured = recommendation.judge(points), [point for point in points if point.times]
        parts.append({"title": title, "recommendation": found, "table": grid(points, found.choice)})
        if found.choice is not None:
            settings = Config.parse({**found.choice.config, "cluster": config.cluster.model_dump()})
            parts[-1] |= {
                "plot": plots.budgets(measured),
                "timeline": plots.lanes(found.choice.timeline),
                "cluster": config.cluster,
                "predictions": list(prediction.predict(settings)),
            }
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        count=f"{len(results)} of {planned} points",
        setting=next((result.setting for result in results if result.times), None),
        parts=parts,
        caveats=caveats(results),
        config=config_file.dump(config),
    )
