"""Times the slowest rank's step with spare experts and without, under a real model's routing.

python launch/bench_spares.py [CONFIG] [KEY=VALUE ...] [--layers 0 11] [--out DIR]

One process mirrors each rank in turn. The config is configs/spare_experts.yaml unless one is named.
"""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch

import overlap
from overlap.cli import job
from overlap.cli.bench_report import publish
from overlap.config import Config
from overlap.distributed import world
from overlap.experiments import routing
from overlap.experiments.bench.table import Row, Table, Timing
from overlap.experiments.bench.timing import interleave
from overlap.experiments.bench.workload import Workload

CONFIG = Path(__file__).parents[1] / "configs/spare_experts.yaml"


def routed(workload: Workload, config: Config, changes: dict[str, Any]) -> Workload:
    """The same tokens and weights, with other picks."""
    other, random = copy(workload), torch.Generator(workload.runtime.device).manual_seed(0)
    other.route(routing.picks(config.updated(changes), config.bench.tokens, random))
    return other


def timed(
    config: Config, variants: dict[str, tuple[Workload, overlap.Runtime]]
) -> dict[str, Timing]:
    """Each is checked first."""
    steps = {}
    for name, (workload, runtime) in variants.items():
        layer = workload.ours(runtime)
        workload.check({name: layer})
        steps[name] = partial(workload.step, layer)
    return interleave(steps, config.bench, runtime)


def tables(config: Config, layers: Sequence[int]) -> Iterator[Table]:
    with ExitStack() as stack:

        def mirror(**changes: Any) -> overlap.Runtime:
            return stack.enter_context(overlap.Runtime(**config.runtime.keywords(**changes)))

        plain, busiest = (mirror(spare_experts=0, mirror_rank=rank) for rank in (None, "busiest"))
        ranks = [mirror(mirror_rank=rank) for rank in range(plain.transport.ranks)]
        workload = Workload(config, plain)
        even = routed(workload, config, {"bench.routing": None})
        both = {"plain": (even, plain), "spare": (even, mirror(mirror_rank=None))}
        # This difference is small, so it takes more rounds.
        times = timed(config.updated({"bench.rounds": 4 * config.bench.rounds}), both)
        cost = {"the slots cost": times["spare"].median / times["plain"].median - 1}
        yield Table(
            "even", "Even routing", [Row(*pair) for pair in times.items()], cost, [f"{plain}."]
        )

        found = []
        for layer in layers:
            uneven = routed(workload, config, {"bench.routing_layer": layer})
            each = {f"rank {rank}": (uneven, runtime) for rank, runtime in enumerate(ranks)}
            times = timed(config, {"even": (even, plain), "plain": (uneven, busiest), **each})
            slowest = max(each, key=lambda name: times[name].median)
            picks = (uneven.ids // (config.model.num_experts // len(ranks))).flatten().bincount()
            found.append({
                "imbalance": float(picks.max() * len(ranks) / picks.sum()),
                "speed-up": times["plain"].median / times[slowest].median,
                "over the even step": times[slowest].median / times["even"].median,
            })  # fmt: skip
            shown = {"without copies": "plain", "with copies": slowest, "even routing": "even"}
            rows = [Row(name, times[variant]) for name, variant in shown.items()]
            yield Table("layer", f"Layer {layer}", rows, found[-1], [f"The slowest is {slowest}."])
    means = {name: statistics.fmean(one[name] for one in found) for name in found[0]}
    yield Table("mean", f"The mean of {len(found)} layer(s)", [], means)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--layers", type=int, nargs="+", default=range(0, 24, 2))
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    args = parser.parse_args()
    named = args.arguments if job.names_file(args.arguments) else [str(CONFIG), *args.arguments]
    config = job.read_config(named, "bench_gpu.yaml")
    publish(tables(config, args.layers), world.choose_device(config.runtime.device), args.out)


if __name__ == "__main__":
    main()
