"""A sweep's results as a table, and as one self-contained page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from overlap import config_file
from overlap.config import Config
from overlap.experiments import named_model
from overlap.experiments.sweep import prediction, recommendation
from overlap.experiments.sweep.results import Result

_FIGURES = (
    "SMs",
    "ms",
    "range",
    "speed-up",
    "hidden",
    "GB/s",
    "busy",
    "TFLOP/s",
    "bound",
    "vs serial",
)
_OURS = "Each point is checked against an fp32 reference."
_FROM_TIMELINE = "Compute is the serial step less the transfers in its timeline."
#: For each kind of subject: what a step is, and how it is checked.
_METHODS = {
    "layer": f"A step is one layer's forward and backward pass. {_OURS}",
    "blocks": f"A step is all micro-batches' passes through whole blocks. {_OURS}",
    "model": "A step is all micro-batches' passes through the model, with no optimizer. The sizes "
    "of each point's loss and gradients are checked against the serial schedule's. "
    + _FROM_TIMELINE,
    "step": f"A step is one call of your function, whose results are not checked. {_FROM_TIMELINE}",
}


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
        "" if result.link_busy is None else f"{result.link_busy:.0%}",
        rate(result.gemm_tflop_s),
        "" if result.bound_ms is None else f"{result.bound_ms:.2f}",
        recommendation.against_serial(result),
    ]


def grid(results: Sequence[Result], choice: Result | None) -> Grid:
    """Of one workload's points, without the columns that would be empty."""
    keys = [key.removeprefix("runtime.") for key in recommendation.knobs(results[0])]
    figures = {id(result): _figures(result) for result in results if result.times}
    shown = [n for n in range(len(_FIGURES)) if any(one[n] for one in figures.values())] or [1]
    rows = [
        Line(
            [
                *map(str, recommendation.knobs(result).values()),
                *(figures[id(result)][n] for n in shown if result.times),
            ],
            result.error,
            result is choice,
        )
        for result in results
    ]
    return Grid([*keys, *(_FIGURES[n] for n in shown)], rows)


def caveats(results: Sequence[Result]) -> list[str]:
    """Each once."""
    return list(
        dict.fromkeys(note for r in results if r.times for note in recommendation.caveats(r))
    )


def page(
    config: Config, results: Sequence[Result], planned: int, sections: Sequence[str] | None = None
) -> str:
    """The HTML. It ends with these `sections` of the config, or with all."""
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
                "loads": found.choice.loads,
                "cluster": config.cluster,
                "predictions": config.cluster.nodes
                and list(prediction.predict(named_model.sized(settings))),
            }
    links = {
        title: plots.links({rate: recommendation.judge(points) for rate, points in rates.items()})
        for title, rates in recommendation.by_link(results).items()
    }
    first = next((result for result in results if result.times), None)
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        count=f"{len(results)} of {planned} points",
        setting=first and first.setting,
        method=first and _METHODS.get(first.subject),
        model=config.model if config.model.transformers else None,
        links=links,
        parts=parts,
        caveats=caveats(results),
        config=config_file.dump(config, sections),
    )
