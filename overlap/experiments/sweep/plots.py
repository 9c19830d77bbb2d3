"""The report's figures, as SVG."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from overlap.experiments.sweep.recommendation import (
    BUDGET,
    Recommendation,
    against_serial,
    budget,
    knobs,
    label,
    presets,
)
from overlap.experiments.sweep.results import Result
from overlap.schedulers import Span

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_PANELS: dict[str, Callable[[Result], float | None]] = {
    "Step, ms": lambda result: result.step.median,
    "Traffic hidden, %": lambda result: result.hidden and 100 * result.hidden,
    "Link alone, GB/s each way": lambda result: result.link_gb_s,
    "Experts on their lane, TFLOP/s": lambda result: result.gemm_tflop_s,
}
#: Of a step whose transfers and experts cannot run alone.
_STEP_PANELS = dict(list(_PANELS.items())[:2])
_BOUND: dict[str, Any] = {"color": "#009e73", "linewidth": 2, "alpha": 0.7, "label": "bound"}
_COLOURS = {
    "dispatch": "#0072b2",
    "combine": "#56b4e9",
    "copies": "#009e73",
    "shared expert": "#f0e442",
    "experts": "#e69f00",
    "weight gradients": "#d55e00",
    "other layers": "#999999",
}


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def budgets(results: Sequence[Result]) -> str:
    """Against the budget, or another swept setting, with a line for each choice of the rest."""
    key = BUDGET if BUDGET in results[0].sweep else next(iter(knobs(results[0])), BUDGET)
    value = {id(r): r.config["runtime"][key.removeprefix("runtime.")] for r in results}
    numeric = all(type(one) is int for one in value.values())
    place = {at: one if numeric else str(one) for at, one in value.items()}
    lines: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda r: place[id(r)] if numeric else 0):
        rest = {k.removeprefix("runtime."): v for k, v in knobs(result).items() if k != key}
        lines.setdefault(label(rest) or "overlapped", []).append(result)

    shown = _PANELS if results[0].gemm_tflop_s else _STEP_PANELS
    figure = Figure(figsize=(10, 0.5 + 1.5 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown) // 2, 2).ravel()
    for axes, (title, read) in zip(panels, shown.items(), strict=True):
        axes.set(title=title, xlabel=key)
        axes.grid(axis="y", color="#e5e5e5")
        for number, (name, line) in enumerate(lines.items()):
            xs, ys = [place[id(r)] for r in line], [read(r) for r in line]
            style = {"color": f"C{number % 10}", "label": name if axes is panels[0] else None}
            axes.plot(xs, ys, "o-" if numeric else "o", markersize=4, **style)
            if axes is panels[0]:
                lows, highs = [r.step.low for r in line], [r.step.high for r in line]
                axes.vlines(xs, lows, highs, style["color"])
        if all(read(result) is None for result in results):
            axes.text(0.5, 0.5, "not above the noise", ha="center", transform=axes.transAxes)
            axes.set(xticks=[], yticks=[], xlabel="")
        elif numeric:
            axes.set_xticks(sorted(set(place.values())))

    baselines = {
        name: sum(r.times[name].median for r in results) / len(results)
        for name in ("serial", "compute")
    } | ({"plain PyTorch": results[0].pytorch_ms} if results[0].pytorch_ms else {})
    for (name, ms), dashes in zip(baselines.items(), ("--", ":", "-."), strict=False):
        panels[0].axhline(ms, color="#555555", linestyle=dashes, linewidth=1, label=name)
    if bounds := [result.bound_ms for result in results if result.bound_ms]:
        panels[0].axhline(sum(bounds) / len(bounds), **_BOUND)
    if lost := [result for result in results if against_serial(result) == "loses"]:
        xs, ys = [place[id(r)] for r in lost], [r.step.median for r in lost]
        panels[0].plot(xs, ys, "x", color="black", markersize=9, label="overlap loses")
    for axes in panels:  # with zero in view, so that noise does not look like a trend
        low, high = axes.get_ylim()
        axes.set_ylim(min(0, low) if axes is panels[1] else 0, max(0, 1.08 * high))
    figure.legend(loc="outside lower center", ncols=5 if len(lines) == 1 else 4, frameon=False)
    return _svg(figure)


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def links(found: Mapping[float, Recommendation]) -> str:
    """Against the link's rate: the recommended point's step with its bound, and its budget."""
    best = {rate: one.choice for rate, one in found.items() if one.choice is not None}
    rates, serial = list(best), {rate: best[rate].times["serial"] for rate in best}
    steps = [serial[rate] if found[rate].serial else best[rate].step for rate in rates]
    figure = Figure(figsize=(10, 4), layout="constrained")
    times, budgets = figure.subplots(1, 2)

    times.plot(rates, [step.median for step in steps], "o-", markersize=4, label="recommended")
    times.vlines(rates, [step.low for step in steps], [step.high for step in steps], "C0")
    grey: dict[str, Any] = {"color": "#555555", "linewidth": 1}
    times.plot(rates, [serial[rate].median for rate in rates], "--", label="serial", **grey)
    maths = [best[rate].times["compute"].median for rate in rates]
    times.plot(rates, maths, ":", label="compute", **grey)
    if any(bounds := [best[rate].bound_ms for rate in rates]):
        times.plot(rates, bounds, **_BOUND)
    times.set_title("Step, ms")

    sms = [0 if found[rate].serial else budget(best[rate]) for rate in rates]
    on_gpu = best[rates[0]].setting["compute_sms"]
    budgets.set_title("Best budget, SMs" + " (no effect on a CPU)" * (not on_gpu))
    budgets.plot(rates, sms, "o-", markersize=4, clip_on=False)
    for rate, count in zip(rates, sms, strict=True):
        text = str(count or "serial")
        budgets.annotate(text, (rate, count), (0, 6), textcoords="offset points", ha="center")
    budgets.yaxis.get_major_locator().set_params(integer=True)

    names = ["\n".join([f"{rate:g}", *presets(rate)]) for rate in rates]
    for axes, top in ((times, times.get_ylim()[1]), (budgets, max(4, *sms))):
        axes.set(xscale="log", xlabel="the link's rate, GB/s each way", ylim=(0, 1.12 * top))
        axes.set_xticks(rates, names, fontsize=9)
        axes.minorticks_off()
        axes.grid(axis="y", color="#e5e5e5")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return _svg(figure)


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def lanes(spans: Sequence[Span]) -> str:
    """A bar for each track. Backward steps are hatched."""
    tracks = sorted({span.track for span in spans}, reverse=True)
    figure = Figure(figsize=(10, 1.2 + 0.45 * len(tracks)), layout="constrained")
    axes, seen, whole = figure.subplots(), {}, max(span.end for span in spans)
    for track, name, start, end, *_ in spans:
        phase = next(phase for phase in _COLOURS if phase in name)
        seen[phase] = Patch(color=_COLOURS[phase], label=phase)
        axes.broken_barh(
            [(start, end - start)],
            (tracks.index(track) - 0.35, 0.7),
            facecolor=_COLOURS[phase],
            edgecolor="white",
            linewidth=0.5 * (end - start > 0.005 * whole),  # an edge would hide a thin bar
            hatch="///" if name.startswith("backward") else None,
        )
    axes.set_yticks(range(len(tracks)), tracks)
    axes.set(xlabel="ms", xlim=(0, None))
    hatched = Patch(facecolor="#777777", edgecolor="white", hatch="///", label="backward")
    figure.legend(
        handles=[*seen.values(), hatched], loc="outside lower center", ncols=8, frameon=False
    )
    return _svg(figure)
