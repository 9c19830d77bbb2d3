"""What a sweep's results recommend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from overlap.config import KNOBS, LINKS
from overlap.experiments.sweep.results import Result
from overlap.schedulers import costs

BUDGET, LINK = "runtime.comm_sms", "runtime.link_gb_s"
NOTHING_SENT = "A single rank sends nothing: set runtime.mirror, or start several ranks."
#: The knobs that matter under the serial schedule too.
_OF_SERIAL = {f"runtime.{key}" for key in ("mover", "bytes_in_flight", "gemm", "gemm_tile")}


def label(settings: Mapping[str, Any]) -> str:
    """As on the command line."""
    return " ".join(f"{key}={value}" for key, value in settings.items())


def knobs(result: Result) -> dict[str, Any]:
    """The swept settings among which there is a choice."""
    return {k: v for k, v in result.sweep.items() if k.removeprefix("runtime.") in KNOBS}


def presets(rate: float | None) -> list[str]:
    """The names that a link of this rate has."""
    return [name for name in LINKS if LINKS[name] == rate]


def by_workload(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Points of other shapes or links are not rivals."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        rest = {key: value for key, value in result.sweep.items() if key not in knobs(result)}
        if names := presets(rest.get(LINK)):
            rest[LINK] = f"{rest[LINK]:g} ({', '.join(names)})"
        groups.setdefault(label(rest), []).append(result)
    return groups


def by_link(results: Sequence[Result]) -> dict[str, dict[float, list[Result]]]:
    """For each workload that was measured at several rates: its points at each, slowest first."""
    groups: dict[str, dict[float, list[Result]]] = {}
    rated = [result for result in results if result.times and result.sweep.get(LINK)]
    for result in sorted(rated, key=lambda result: result.sweep[LINK]):
        rest = {k: v for k, v in result.sweep.items() if k != LINK and k not in knobs(result)}
        groups.setdefault(label(rest), {}).setdefault(result.sweep[LINK], []).append(result)
    return {title: rates for title, rates in groups.items() if len(rates) > 1}


def beats(one: Result, other: Result) -> bool:
    """Points are timed at different moments. Serial, timed beside each, shows the clock's drift."""
    drift = other.times["serial"].median / one.times["serial"].median
    return one.step.beats(other.step, max(1, drift))


def against_serial(result: Result) -> str:
    """`wins`, `tie` or `loses`."""
    step, serial = result.step, result.times["serial"]
    return "wins" if step.beats(serial) else "loses" if serial.beats(step) else "tie"


@dataclass(frozen=True)
class Recommendation:
    """The `choice` is None if no point was measured."""

    choice: Result | None
    advice: str
    reason: str
    #: Whether the advice is the serial schedule, which `choice` does not beat.
    serial: bool = False


def judge(results: Sequence[Result]) -> Recommendation:
    """Of the points that beat serial and tie with the fastest, the one with the fewest SMs."""
    measured = [result for result in results if result.times]
    if not measured:
        return Recommendation(None, "No point could be measured", "The table has the errors.")
    winners = [result for result in measured if against_serial(result) == "wins"]
    fastest = min(winners or measured, key=lambda result: result.step.median)
    if not any(result.sends for result in measured):
        return Recommendation(fastest, "There is no budget to choose", NOTHING_SENT)
    schedules = {result.config["runtime"].get("schedule") for result in measured}
    if schedules == {"serial"} and not _OF_SERIAL & measured[0].sweep.keys():
        reason = "runtime.schedule is serial, so no point overlaps anything. Set it to paired."
        return Recommendation(fastest, "There is no budget to choose", reason, serial=True)
    if not winners:
        name = label(knobs(fastest)) or "with the given settings"
        how = "ties with" if against_serial(fastest) == "tie" else "loses to"
        reason = (
            f"Overlap gains nothing here: the fastest point, {name}, takes "
            f"{fastest.step.median:.2f} ms and {how} serial's {fastest.times['serial'].median:.2f}."
        )
        return Recommendation(fastest, "Use runtime.schedule=serial", reason, serial=True)
    tied = [result for result in winners if not beats(fastest, result)]
    best = min(tied, key=lambda r: (budget(r), r.step.median))
    name, serial = label(knobs(best)) or "these settings", best.times["serial"].median
    reason = f"A step takes {best.step.median:.2f} ms against serial's {serial:.2f}"
    reason += f" ({best.speed_up:.2f}x)"
    reason += "." if best.hidden is None else f", which hides {best.hidden:.0%} of the traffic."
    if len(tied) > 1:
        others = "; ".join(label(knobs(result)) for result in tied[:4] if result is not best)
        reason += f" It ties with {others}{' and more' * (len(tied) > 4)}, and takes no more SMs."
    elif len(measured) > 1 and all(beats(best, r) for r in measured if r is not best):
        reason += " Every other point is slower by more than the noise."
    return Recommendation(best, f"Use {name}", reason)


def budget(result: Result) -> int:
    """The SMs that it asked for, or that `auto` came to."""
    asked = result.config["runtime"]["comm_sms"]
    return result.setting["comm_sms"] if asked == "auto" else asked


def caveats(result: Result) -> list[str]:
    """What the figures cannot tell."""
    notes = []
    if not result.setting["compute_sms"]:
        notes.append("These are CPU ranks: SM budgets have no effect, and nothing runs at once.")
    if link := result.setting.get("mirrored_link"):
        link = (
            link.partition(", slowed")[0] + ", slowed to each rate"
            if result.sweep.get(LINK)
            else link
        )
        network = result.setting.get("mirrored_network")
        hops = f"plays two hops across {network}," if network else "has one hop,"
        notes.append(
            f"The ranks are mirrored over {link}. A mirror {hops} never waits for a slower "
            "peer and receives as much as it sends: confirm its budget on the cluster."
        )
    if result.config["runtime"].get("mirror_rank") is not None:
        notes.append(
            "The mirror plays one rank of an uneven group. The slowest rank sets the step."
        )
    elif link and result.loads and result.loads.hot_rank is not None:
        notes.append(
            "These times are those of a rank with the mean load, but a cluster waits for its "
            "busiest."
            + " runtime.mirror_rank=busiest plays that one."
            * ("mirrored_network" not in result.setting)
        )
    too_fast = (result.config["runtime"].get("link_gb_s") or 0) * 1e9 > costs.PCIE.rate
    if too_fast and "PCIe" in result.setting.get("mirrored_link", ""):
        notes.append(
            "link_gb_s only slows a link down, and PCIe may be slower than the rate that was asked "
            "for. For such rates set runtime.transport=peer."
        )
    if result.subject == "model":
        notes.append("The weights are random, so the routing is not the trained model's.")
    return notes
