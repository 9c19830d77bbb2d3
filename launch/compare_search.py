"""Holds `overlap tune` and `auto` against a full sweep, on one GPU in mirror mode.

python launch/compare_search.py runs/c configs/sweeps/qwen3.yaml runtime.transport=host

A sweep's points are timed minutes apart, and its fastest is partly a lucky one. So its best few
are timed again, in turn with what `tune` and `auto` have chosen.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from overlap import config_file
from overlap.cli import job
from overlap.cli.bench_report import publish
from overlap.cli.sweep import sweep
from overlap.cli.tune import tune
from overlap.config import KNOBS, Config, RuntimeConfig
from overlap.distributed import world
from overlap.experiments.bench.table import Row, Table, Timing
from overlap.experiments.sweep import recommendation
from overlap.experiments.sweep.results import Log
from overlap.schedulers.costs import BUDGETS

GRID = {"comm_sms": list(BUDGETS), "chunks": [1, 2, 4, 8], "partition": ["green", "cap"]}
AUTO = {"runtime.comm_sms": "auto", "runtime.chunks": "auto"}
#: And how long each of them runs.
FINALISTS, FINAL_SECONDS = 4, 1.2
SMALL_CALLS = (16, 128, 1024, 4096)


def in_turn(config: Config, rivals: dict[str, RuntimeConfig], rounds: int) -> dict[str, Timing]:
    """And serial. In turns of one step, the host's speed and the GPU's clock are alike for all."""
    single_steps = config.updated({"bench.seconds": 0})
    with job.experiment("compare", config, None) as running, running.open(single_steps) as harness:
        rivals = rivals | {"serial": harness.serial(config.runtime)}
        for settings in rivals.values():
            harness.check(settings)
        steps = {name: (settings, harness.subject.step) for name, settings in rivals.items()}
        return harness.time(steps, max(3, rounds))


def seconds_of(command: Callable[..., None], config: Config, folder: Path) -> float:
    folder.mkdir(parents=True)  # a sweep that resumed would take no time
    (folder / "given.yaml").write_text(config_file.dump(config))
    start = time.perf_counter()
    command([str(folder / "given.yaml")], out=folder)
    return time.perf_counter() - start


def final(auto: Config, folder: Path, seconds: dict[str, float]) -> Table:
    points = [point for point in Log(folder / "sweep").ended.values() if point.times]
    best = sorted(points, key=lambda point: point.step.median)[:FINALISTS]
    finalists = {recommendation.label(point.sweep): Config.parse(point.config) for point in best}
    configs = {**finalists, "tune": config_file.load(folder / "tune/tuned.yaml"), "auto": auto}
    rounds = round(FINAL_SECONDS * 1e3 / best[0].step.median)
    times = in_turn(auto, {name: one.runtime for name, one in configs.items()}, rounds)
    fastest = min(times[name].median for name in finalists)
    rows = [Row(name, ms, {"over the best": ms.median / fastest}) for name, ms in times.items()]
    chosen = recommendation.label({key: getattr(configs["tune"].runtime, key) for key in KNOBS})
    summary = {"the sweep's best, ms": fastest, **seconds}
    return Table("final", "The best points", rows, summary, [f"tune chose {chosen}"])


def small_call(auto: Config, tokens: int) -> Table:
    """Such a step's time is the host's, and varies so much that it takes many rounds."""
    config = auto.updated({"bench.tokens": tokens})
    times = in_turn(config, {"auto": config.runtime}, 121 if tokens <= 1024 else 41)
    summary = {"auto / serial": times["auto"].median / times["serial"].median}
    return Table("small call", f"{tokens} tokens", [Row(*pair) for pair in times.items()], summary)


def tables(auto: Config, out: Path) -> Iterator[Table]:
    grid = auto.model_copy(update={"sweep": {f"runtime.{key}": GRID[key] for key in GRID}})
    # tune goes first, and so pays for whatever the process does only once.
    seconds = {"tune took, s": seconds_of(tune, auto, out / "tune")}
    seconds["the sweep took, s"] = seconds_of(sweep, grid, out / "sweep")
    yield final(auto, out, seconds)
    yield from (small_call(auto, tokens) for tokens in SMALL_CALLS if tokens < auto.bench.tokens)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a new folder")
parser.add_argument("config")
parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
args = parser.parse_args()

job.make_room_for_streams()  # before CUDA starts
auto = config_file.load(args.config, args.settings).updated(AUTO).model_copy(update={"sweep": {}})
publish(tables(auto, args.out), world.choose_device(auto.runtime.device), args.out)
