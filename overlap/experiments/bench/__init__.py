"""Benchmarks. Each checks its results before it times them, and gives a table."""

from collections.abc import Iterator, Sequence

from overlap.config import BenchConfig, Config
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
from overlap.experiments.bench.setting import require_one_group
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
#: They time CUDA graphs, or read the GPU's memory.
_ON_A_GPU = {"latency", "links", "local", "scaling"}


def _names(config: Config, runtime: Runtime) -> Sequence[str]:
    """Refuses any that cannot be timed, before the others have taken minutes."""
    names, uneven = list(config.bench.tables), config.runtime.mirror_rank is not None
    if uneven and config.bench.tables == BenchConfig().tables:
        names = [name for name in names if name not in _EVEN]
    on_a_gpu = _ON_A_GPU - ({"local"} if config.model.transformers else set())
    for applies, refused, why in (
        (uneven, _EVEN, "with runtime.mirror_rank"),
        (config.runtime.mirrored_nodes > 1, _ONE_LINK, "on a mirror of several nodes"),
        (runtime.device.type != "cuda", on_a_gpu, "without a GPU"),
    ):
        if applies and (asked := refused & set(names)):
            raise ConfigError(f"bench.tables: {min(asked)} cannot be timed {why}")
    return names


def run(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Measure the tables that `config.bench` names."""
    require_one_group(runtime)
    tables = _NAMED_MODEL_TABLES if config.model.transformers else _TABLES
    for name in _names(config, runtime):
        yield from tables[name](config, runtime)
