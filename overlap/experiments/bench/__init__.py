"""Benchmarks. Each checks its results before it times them, and gives a table."""

from collections.abc import Iterator

from overlap.config import Config
from overlap.errors import ConfigError
from overlap.experiments.bench import (
    blocks,
    experts,
    fp8,
    host,
    lanes,
    latency,
    local,
    model,
    scaling,
    step,
    transfers,
)
from overlap.experiments.bench.table import Table
from overlap.runtime import Runtime

__all__ = ["Table", "run"]

_TABLES = {
    "step": step.measure,
    "blocks": blocks.measure,
    "transfers": transfers.measure,
    "lanes": lanes.measure,
    "experts": experts.measure,
    "fp8": fp8.measure,
    "host": host.measure,
    "local": local.measure,
    "latency": latency.measure,
    "scaling": scaling.measure,
    "transformers": model.measure,
}


def run(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Measure the tables that `config.bench` names."""
    if runtime.ep_size < runtime.world_size:
        raise ConfigError("runtime.ep_size: a benchmark is one expert group; start that many ranks")
    for name in config.bench.tables:
        yield from _TABLES[name](config, runtime)
