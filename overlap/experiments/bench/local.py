"""The step over `local`: the same maths with no traffic, and with no host in the way."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch

from overlap.config import NO_MIRROR, Config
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


def replayed(config: Config, workload: Workload, stack: ExitStack) -> dict[str, Variant]:
    """`local`, and its forward pass alone. Both are checked, and replayed from CUDA graphs."""
    runtime = workload.runtime
    if runtime.world_size > 1:
        raise ConfigError("bench.tables: the local and links tables are for one process")
    settings = NO_MIRROR | {"capacity_factor": 1, "mover": "auto"}
    one_rank = stack.enter_context(Runtime(**runtime.config.keywords(**settings, partition="off")))
    alone = _alone(config, workload, one_rank)
    layer = alone.ours(one_rank)
    alone.check({"local": layer})

    def forward() -> list[torch.Tensor]:
        return [layer(alone.x, alone.ids, alone.weights, alone.local_weights()).detach()]

    steps: dict[str, Callable[[], list[torch.Tensor]]] = {"local": partial(alone.step, layer)}
    steps["local forward"] = forward
    stack.callback(steps.clear)  # the graphs need the weights that these hold
    return {name: captured(step, one_rank) for name, step in steps.items()}


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The step is eager."""
    workload = Workload(config, runtime)
    with ExitStack() as stack:
        variants = {"local": replayed(config, workload, stack)["local"]}
        workload.check({"step": workload.ours(runtime)})
        variants["step"] = partial(workload.step, workload.ours(runtime))
        times = interleave(variants, config.bench, runtime)
    summary = {"step / local": times["step"].median / times["local"].median}
    yield Table("local", "Forward and backward", [Row(*pair) for pair in times.items()], summary)
