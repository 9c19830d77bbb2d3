"""The step over its bound, which no schedule inside one layer call can beat."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch

from overlap.config import Config
from overlap.errors import ConfigError
from overlap.experiments import timeline
from overlap.experiments.bench import local, step
from overlap.experiments.bench.parts import Transfers
from overlap.experiments.bench.table import Row, Table, Timing
from overlap.experiments.bench.timing import interleave
from overlap.experiments.bench.transfers import both_ways
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime


def bound(local_step: float, local_forward: float, wire: float) -> float:
    """Each pass takes as long as its maths, or as its dispatch and combine, whichever is more."""
    return max(local_forward, wire) + max(local_step - local_forward, wire)


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """PCIe's rate is that of the copy engines, both ways at once, timed in turn with the rest."""
    slowed, staged = runtime.config.link_gb_s, runtime.transport.staged
    if runtime.transport.ranks == 1 or not (slowed or staged):
        raise ConfigError("bench.tables: links needs a mirror over host, or one with link_gb_s")
    workload = Workload(config, runtime)
    with ExitStack() as stack:
        variants = local.replayed(config, workload, stack)
        steps, notes = step.rivals(workload, config.bench, stack)
        with torch.no_grad():
            size = sum(Transfers(workload, runtime, config.model.num_experts).bytes.values())
        if staged:
            variants["wire"] = both_ways(size, runtime.device)
        times = interleave(variants | steps, config.bench, runtime)
        traced = timeline.of(steps["overlapped"], runtime)
    if slowed and ("wire" not in times or size / slowed / 1e6 > times["wire"].median):
        times["wire"] = Timing.of([size / slowed / 1e6])

    least = bound(*(times[name].median for name in ("local", "local forward", "wire")))
    rows = [Row(name, times[name]) for name in ("local", "local forward", "wire")]
    rows += [
        Row(name, times[name], {"over the bound": times[name].median / least}) for name in steps
    ]
    summary = {
        "link, GB/s": times["wire"].per_second(size / 1e9),
        "bound, ms": least,
        "step / bound": times["overlapped"].median / least,
    }
    ours = next(row for row in rows if row.name == "overlapped")
    ours.figures["chunks"] = runtime.engine.automatic.overlapped_chunks
    yield Table("links", "Forward and backward", rows, summary, notes, traced)
