"""Times the slowest rank's step with spare experts and without, under a real model's routing.

python launch/bench_spares.py [CONFIG] [KEY=VALUE ...] [--layers 0 11]

One process mirrors each rank in turn. The config is configs/spare_experts.yaml unless one is named.
"""

import argparse
import statistics
from contextlib import ExitStack
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch

import overlap
from overlap.cli import job
from overlap.config import Config
from overlap.experiments import routing
from overlap.experiments.bench import setting
from overlap.experiments.bench.timing import interleave
from overlap.experiments.bench.workload import Workload

CONFIG = Path(__file__).parents[1] / "configs/spare_experts.yaml"


def routed(workload: Workload, config: Config, changes: dict[str, Any]) -> Workload:
    """The same tokens and weights, with other picks."""
    other, random = copy(workload), torch.Generator(workload.runtime.device).manual_seed(0)
    other.route(routing.picks(config.updated(changes), config.bench.tokens, random))
    return other


def milliseconds(
    config: Config, variants: dict[str, tuple[Workload, overlap.Runtime]]
) -> dict[str, float]:
    """Each is checked first."""
    steps = {}
    for name, (workload, runtime) in variants.items():
        layer = workload.ours(runtime)
        workload.check({name: layer})
        steps[name] = partial(workload.step, layer)
    return {name: ms.median for name, ms in interleave(steps, config.bench, runtime).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--layers", type=int, nargs="+", default=range(0, 24, 2))
    options = parser.parse_args()
    named = (
        options.arguments
        if job.names_file(options.arguments)
        else [str(CONFIG), *options.arguments]
    )
    config = job.read_config(named, "bench_gpu.yaml")
    with ExitStack() as stack:

        def mirror(**changes: Any) -> overlap.Runtime:
            return stack.enter_context(overlap.Runtime(**config.runtime.keywords(**changes)))

        plain, busiest = (mirror(spare_experts=0, mirror_rank=rank) for rank in (None, "busiest"))
        ranks = [mirror(mirror_rank=rank) for rank in range(plain.transport.ranks)]
        workload = Workload(config, plain)
        even = routed(workload, config, {"bench.routing": None})
        both = {"plain": (even, plain), "spare": (even, mirror(mirror_rank=None))}
        # This difference is small, so it takes more rounds.
        times = milliseconds(config.updated({"bench.rounds": 4 * config.bench.rounds}), both)
        print(f"{setting.card(plain.device)}; {plain}")
        print(f"Even routing: the slots cost {times['spare'] / times['plain'] - 1:.1%}", flush=True)

        gains, over_even = [], []
        for layer in options.layers:
            uneven = routed(workload, config, {"bench.routing_layer": layer})
            each = {f"rank {rank}": (uneven, runtime) for rank, runtime in enumerate(ranks)}
            times = milliseconds(
                config, {"even": (even, plain), "plain": (uneven, busiest), **each}
            )
            slowest = max(each, key=times.__getitem__)
            gains.append(times["plain"] / times[slowest])
            over_even.append(times[slowest] / times["even"])
            print(
                f"Layer {layer}: {times['plain']:.2f} ms without copies, {times[slowest]:.2f} with "
                f"them ({slowest}), {times['even']:.2f} under even routing",
                flush=True,
            )
    gain, over = statistics.fmean(gains), statistics.fmean(over_even)
    print(f"The slowest rank is {gain:.2f}x faster, and takes {over:.2f} times the even step")


if __name__ == "__main__":
    main()
