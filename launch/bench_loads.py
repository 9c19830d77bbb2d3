"""Counts the busiest rank's picks under the Granite trace, with and without spare experts.

python launch/bench_loads.py [--out DIR]

The copies are planned on the host, as they would be over NVLink. It needs no GPU.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from overlap import config_file
from overlap.cli.bench_report import publish
from overlap.experiments import routing
from overlap.experiments.bench.table import Table
from overlap.experiments.loads import Loads, Slots, balance
from overlap.schedulers import costs

CONFIG = Path(__file__).parents[1] / "configs/spare_experts.yaml"
LAYERS, RANKS = 24, 8


def tables() -> Iterator[Table]:
    """Every rank has the same picks, as in a mirror."""
    config, random, layers = config_file.load(CONFIG), torch.Generator().manual_seed(0), {}
    for layer in range(LAYERS):
        one = config.updated({"bench.routing_layer": layer})
        ids = routing.picks(one, config.bench.tokens, random)
        layers[layer] = ids.flatten().bincount(minlength=config.model.num_experts).tolist()
    loads = [Loads(tuple(range(RANKS)), layers)] * RANKS
    for spare in (0, 1, 2, 4):
        found = balance(loads, Slots(spare, RANKS, costs.least_picks_of_a_copy(costs.NVLINK)))
        assert found.by_rank is not None
        summary = {"slots": spare, "mean": found.imbalance, "worst": max(found.by_rank.values())}
        yield Table("loads", f"{spare} slot(s)", [], summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    publish(tables(), torch.device("cpu"), parser.parse_args().out)


if __name__ == "__main__":
    main()
