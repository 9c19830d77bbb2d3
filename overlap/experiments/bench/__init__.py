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
    links,
    local,
    model,
    model_step,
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
    "links": links.measure,
    "latency": latency.measure,
    "scaling": scaling.measure,
    "transformers": model.measure,
}
#: With `model.transformers`. The other tables then time our layer at that model's sizes.
_NAMED_MODEL_TABLES = _TABLES | {"step": model_step.measure, "local": model_step.measure_local}
#: Their checks or their baselines take a mirror's ranks to have even loads.
_EVEN = {"host", "latency", "scaling", "transfers", "transformers"}
#: Theirs, or their figures, know of one link.
_ONE_LINK = {"host", "latency", "links", "scaling", "transformers"}


def run(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Measure the tables that `config.bench` names."""
    if runtime.ep_size < runtime.world_size:
        raise ConfigError("runtime.ep_size: a benchmark is one expert group; start that many ranks")
    if config.runtime.mirror_rank is not None and (even := _EVEN & {*config.bench.tables}):
        raise ConfigError(f"bench.tables: {min(even)} cannot be timed with runtime.mirror_rank")
    if config.runtime.mirrored_nodes > 1 and (one := _ONE_LINK & {*config.bench.tables}):
        raise ConfigError(f"bench.tables: {min(one)} cannot be timed on a mirror of several nodes")
    tables = _NAMED_MODEL_TABLES if config.model.transformers else _TABLES
    for name in config.bench.tables:
        yield from tables[name](config, runtime)
