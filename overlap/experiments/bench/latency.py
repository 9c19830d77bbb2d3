"""How long one step takes from its call to its end: as it is, with a capacity, and in a graph."""

from collections.abc import Iterator
from functools import partial

import torch

from overlap.config import Config
from overlap.errors import ConfigError
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, captured, interleave
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime


def _to_its_end(step: Variant) -> None:
    step()
    torch.cuda.current_stream().synchronize()


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The host waits for each step before it begins the next."""
    if not runtime.config.capacity_factor:
        raise ConfigError("bench.tables: latency needs runtime.capacity_factor")
    workload = Workload(config, runtime)
    with Runtime(**runtime.config.keywords(capacity_factor=None)) as waiting:
        layers = {"no capacity": workload.ours(waiting), "capacity": workload.ours(runtime)}
        workload.check(layers)
        steps: dict[str, Variant] = {n: partial(workload.step, one) for n, one in layers.items()}
        steps["capacity, in a graph"] = captured(
            partial(workload.step, layers["capacity"]), runtime
        )

        variants = {name: partial(_to_its_end, step) for name, step in steps.items()}
        times = interleave(variants, config.bench, runtime)
    rows = [Row(name, ms) for name, ms in times.items()]
    yield Table("latency", f"One step of {config.bench.tokens} tokens", rows)
