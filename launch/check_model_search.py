"""Holds `overlap.tune` and `overlap.trace` against measurements, on a named model in a mirror.

python launch/check_model_search.py runs/m configs/models/qwen3_30b_a3b.yaml

The model is built once. Each line that starts with `ok` or `MISSED` is a target, and the exit
status is 1 if one was missed. The targets are meant for a GPU.
"""

import argparse
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import overlap
from overlap import config_file
from overlap.cli import bench_report
from overlap.cli.job import make_room_for_streams
from overlap.config import KNOBS, NO_MIRROR, Config, RuntimeConfig
from overlap.experiments import named_model
from overlap.experiments.bench.harness import Harness
from overlap.experiments.bench.model_step import ModelStep
from overlap.experiments.bench.table import Row, Table, Timing
from overlap.experiments.bench.timing import interleave
from overlap.experiments.sweep.recommendation import label
from overlap.experiments.sweep.results import Log
from overlap.experiments.trace.summary import Summary
from overlap.runtime.sharding import expert_modules
from overlap.schedulers.costs import BUDGETS, EVEN_CHUNKS

GRID: dict[str, Any] = {
    "comm_sms": BUDGETS,
    "chunks": EVEN_CHUNKS,
    "partition": ["green", "cap"],
    "confine_dense": [False, True],
}
#: The fastest of several times is partly a lucky one. So a sweep's best few points are timed again
#: with serial, and the winner once more beside tune's choice.
FINALISTS, FINALIST_ROUNDS, FINAL_ROUNDS = 4, 7, 25
MOST_SECONDS, MOST_SLOWER, MOST_ERROR, MOST_GROWTH = 120, 0.02, 0.15, 2**22

#: Whether a target was met, and what was measured.
Check = tuple[bool, str]


class Checks:
    """Each starts from the config's own settings."""

    def __init__(self, config: Config, runtime: overlap.Runtime, args: argparse.Namespace) -> None:
        self.config, self.runtime, self.out = config, runtime, args.out
        self.rounds, self.swept = args.rounds, args.swept
        self.subject = ModelStep(config, runtime)
        self.step = self.subject.step
        self.report = bench_report.alone(runtime.device, self.out)
        self.single_steps = config.updated({"bench.seconds": 0}).bench
        self.grid = {
            key: GRID[key] for key in (args.keys if runtime.device.type == "cuda" else ["chunks"])
        }

    def search(self, rate: float) -> Iterator[Check]:
        """`tune` goes first, and so pays for whatever the process does only once."""
        runtime, step, given = self.runtime, self.step, self.runtime.config
        start = time.perf_counter()
        best = overlap.tune(step, runtime, out=self.out / f"tune-{rate:g}")
        seconds = time.perf_counter() - start
        yield seconds < MOST_SECONDS, f"tune took {seconds:.0f} s and chose {best}"

        runtime.configure(**given.model_dump(include=set(KNOBS)))
        rows = self.sweep(rate)
        failed = [row for row in rows if row["error"]]
        yield not failed, f"{len(failed)} of the sweep's {len(rows)} points failed"

        rivals = {"serial": Harness.plain_serial(given)}
        for row in sorted(rows, key=lambda row: -row.get("speed_up", 0))[:FINALISTS]:
            point = {key: row[f"runtime.{key}"] for key in self.grid}
            rivals[label(point)] = given.changed(point)
        times = self.time(rivals, FINALIST_ROUNDS)
        winner = min(times, key=lambda name: times[name].median)
        final = self.time({"tune": given.changed(best), winner: rivals[winner]}, FINAL_ROUNDS)
        slower = final["tune"].median / final[winner].median - 1
        summary = {"GB/s": rate, "points": len(rows), "tune took, s": seconds}
        summary |= {"tune is slower by": slower}
        summary |= {"serial / best": times["serial"].median / times[winner].median}
        pair = [Row("tune", final["tune"]), Row("best", final[winner])]
        self.report.add(Table("search", "The final", pair, summary, [label(best), winner]))
        yield slower <= MOST_SLOWER, f"tune's step is {slower:+.1%} from the best, {winner}"

    def sweep(self, rate: float) -> list[dict[str, Any]]:
        name = f"sweep-{rate:g}"
        if self.swept:
            if not (points := Log(self.swept / name).ended):
                sys.exit(f"error: {self.swept / name} holds no sweep")
            return [point.row() for point in points.values()]
        timing: dict[str, Any] = {"rounds": self.rounds, "seconds": 0}
        return overlap.sweep(self.step, self.runtime, self.grid, out=self.out / name, **timing)

    def time(self, settings: dict[str, RuntimeConfig], rounds: int) -> dict[str, Timing]:
        harness = Harness(self.subject, self.single_steps, self.runtime.engine.group)
        return harness.time({name: (one, self.step) for name, one in settings.items()}, rounds)

    def traced(self, name: str) -> Summary:
        self.step()
        with overlap.trace(self.out / f"{name}.json", self.runtime) as trace:
            self.step()
        return trace.summary

    def exposed(self, rate: float) -> Iterator[Check]:
        """Against the step less `local`, for which a second model is built on one rank."""
        runtime = self.runtime
        with overlap.Runtime(**runtime.config.keywords(**NO_MIRROR)) as one_rank:
            local = ModelStep(self.config, one_rank, folded=runtime.transport.ranks)
            for schedule in ("serial", "paired"):
                runtime.configure(schedule=schedule)
                variants = {"local": local.step, "step": self.step}
                times = interleave(variants, self.single_steps, runtime)
                step, maths = times["step"].median, times["local"].median
                traces = [self.traced(f"{schedule}-{rate:g}") for _ in range(3)]
                exposed = statistics.median(one.exposed_ms for one in traces)
                error = (exposed - (step - maths)) / step
                rows = [Row(*pair) for pair in times.items()]
                summary = {"GB/s": rate, "exposed, ms": exposed, "off by": error}
                self.report.add(Table("exposed", schedule, rows, summary))
                figures = f"step {step:.1f} ms, local {maths:.1f}, exposed {exposed:.1f}"
                yield abs(error) <= MOST_ERROR, f"{schedule}: {figures}; off by {error:+.1%}"

    def faults(self, rate: float) -> Iterator[Check]:
        """A host that sleeps for twice the step, and a layer whose picks all go to one rank."""
        experts, ranks = expert_modules(self.subject.model)[-1], self.runtime.transport.ranks
        each, hot = named_model.sized(self.config).model.num_experts // ranks, ranks - 1
        healthy = self.traced("healthy")
        yield healthy.slow_host is None, f"a healthy host: waited {healthy.host_wait_ms:.1f} ms"

        pause = 2 * healthy.step_ms / 1e3 / self.config.train.microbatches
        with self.subject.model.register_forward_pre_hook(lambda *_: time.sleep(pause)):
            slow = self.traced("slow-host")
        yield slow.slow_host == 0, f"a slow host: waited {slow.host_wait_ms:.1f} ms"

        def to_one_rank(_: object, args: Any, kwargs: Any) -> Any:
            def moved(x: torch.Tensor) -> torch.Tensor:
                return x if x.is_floating_point() else x % each + hot * each

            return tuple(map(moved, args)), {name: moved(x) for name, x in kwargs.items()}

        with experts.register_forward_pre_hook(to_one_rank, with_kwargs=True):
            named = self.traced("hot-rank").hot_rank
        yield named == hot, f"a hot rank {hot}: rank {named} is named"

    def leaks(self, rate: float) -> Iterator[Check]:
        """Once each setting has run, a hundred more changes must add nothing."""
        grid = {key: self.grid[key] for key in self.grid if key != "chunks"} or self.grid
        points = [dict(zip(grid, one, strict=True)) for one in itertools.product(*grid.values())]
        runtime, streams, held = self.runtime, set[int](), []
        for count in (len(points), 100):
            for point in itertools.islice(itertools.cycle(points), count):
                runtime.configure(**point)
                self.step()
                lanes = runtime.partition.lanes
                streams |= {s.handle for s in (lanes.compute, lanes.comm) if s.queue is not None}
            runtime.check()
            self.subject.model.zero_grad()  # or their places decide which segments can be freed
            gc.collect()
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0] if runtime.device.type == "cuda" else 0
            held.append((len(streams), torch.cuda.memory_allocated(), -free))
        more, tensors, card = (after - before for before, after in zip(*held, strict=True))
        added = f"{more} streams, {tensors} bytes of tensors and {card} on the card"
        yield not more and max(tensors, card) <= MOST_GROWTH, f"100 changes added {added}"


PARTS = ("search", "exposed", "faults", "leaks")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the reports, the traces and bench.json")
parser.add_argument("config")
parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
parser.add_argument("--rates", nargs="+", type=float, default=[160, 50], metavar="GB/S")
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--keys", nargs="+", choices=GRID, default=list(GRID), help="of the sweep")
parser.add_argument("--rounds", type=int, default=2, help="of the sweep")
parser.add_argument("--swept", type=Path, help="an earlier run's folder, whose sweeps to use")
parser.add_argument("--exit-zero", action="store_true", help="also if a target is missed")
args = parser.parse_args()

make_room_for_streams()
config, results = config_file.load(args.config, args.settings), list[Check]()
if not (config.model.transformers and config.runtime.mirror):
    parser.error("the config needs model.transformers and runtime.mirror")
with overlap.Runtime(**config.runtime.keywords()) as runtime:
    checks = Checks(config, runtime, args)
    for part in args.only:
        for rate in args.rates[: 1 if part in ("faults", "leaks") else None]:
            runtime.configure(**config.runtime.keywords(link_gb_s=rate))
            for met, text in getattr(checks, part)(rate):
                results.append((met, f"{'ok' if met else 'MISSED'} at {rate:g} GB/s: {text}"))
                print(results[-1][1], flush=True)
print("", *(line for _, line in results), sep="\n")
sys.exit(not (args.exit_zero or all(met for met, _ in results)))
