"""The step over `local`: the same maths with no traffic, and with no host in the way."""

from collections.abc import Iterator
from functools import partial

import torch

from overlap.config import Config
from overlap.errors import ConfigError
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, captured, interleave
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime


def _alone(config: Config, workload: Workload, runtime: Runtime) -> Workload:
    """The same tokens and picks, on one rank that holds as many experts as each of the others."""
    count = len(workload.local_weights().down)
    # A token may now pick an expert twice. Only the router, which is not used, would mind.
    changes = {"model.num_experts": count, "model.top_k": min(count, config.model.top_k)}
    alone = Workload(config.updated(changes), runtime)
    alone.x, alone.weights, alone.grad = workload.x, workload.weights, workload.grad
    alone.ids = torch.where(workload.ids < 0, workload.ids, workload.ids % count)
    return alone


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """`local` is replayed from a CUDA graph, and the step is eager."""
    if runtime.device.type != "cuda" or runtime.world_size > 1:
        raise ConfigError("bench.tables: the local table is for one process on a GPU")
    workload = Workload(config, runtime)
    workload.check({"step": workload.ours(runtime)})
    settings = runtime.config.keywords(mirror=None, link_gb_s=None, capacity_factor=1)
    with Runtime(**settings) as one_rank:
        alone = _alone(config, workload, one_rank)
        alone.check({"local": alone.ours(one_rank)})
        variants: dict[str, Variant] = {
            "local": captured(partial(alone.step, alone.ours(one_rank)), one_rank),
            "step": partial(workload.step, workload.ours(runtime)),
        }
        times = interleave(variants, config.bench, runtime)
    summary = {"step / local": times["step"].median / times["local"].median}
    yield Table("local", "Forward and backward", [Row(*pair) for pair in times.items()], summary)
