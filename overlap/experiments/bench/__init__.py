"""Benchmarks. Each checks its results before it times them, and gives a table."""

from collections.abc import Iterator

from overlap.config import Config
from overlap.experiments.bench import experts, lanes, step, transfers
from overlap.experiments.bench.table import Table
from overlap.runtime import Runtime

__all__ = ["Table", "run"]

_TABLES = {
    "step": step.measure,
    "transfers": transfers.measure,
    "lanes": lanes.measure,
    "experts": experts.measure,
}


def run(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Measure the tables that `config.bench` names."""
    for name in config.bench.tables:
        yield from _TABLES[name](config, runtime)
