"""Counts the busiest rank's picks under the Granite trace, with and without spare experts.

python launch/bench_loads.py [--out DIR]

The copies are planned on the host, as they would be over NVLink. It needs no GPU.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from overlap import config_file
from overlap.cli.bench_report import publish
from overlap.experiments import routing
from overlap.experiments.bench.table import Table
from overlap.experiments.loads import Slots
from overlap.schedulers import costs

CONFIG = Path(__file__).parents[1] / "configs/spare_experts.yaml"
LAYERS, RANKS = 24, 8


def tables() -> Iterator[Table]:
    """Every rank has the same picks, as in a mirror."""
    config, random, layers = config_file.load(CONFIG), torch.Generator().manual_seed(0), []
    for layer in range(LAYERS):
        one = config.updated({"bench.routing_layer": layer})
        ids = routing.picks(one, config.bench.tokens, random)
        layers.append(RANKS * ids.flatten().bincount(minlength=config.model.num_experts).numpy())
    for spare in (0, 1, 2, 4):
        slots = Slots(spare, RANKS, costs.least_picks_of_a_copy(costs.NVLINK))
        loads = [slots.loads(picks, RANKS) for picks in layers]
        busiest = [float(one.max() / one.mean()) for one in loads]
        summary = {"slots": spare, "mean": statistics.fmean(busiest), "worst": max(busiest)}
        yield Table("loads", f"{spare} slot(s)", [], summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    publish(tables(), torch.device("cpu"), parser.parse_args().out)


if __name__ == "__main__":
    main()
