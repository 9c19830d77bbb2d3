"""DualPipeV: PyTorch's schedule and stages, with its forward-and-backward steps really paired."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn

from overlap._torch_pipelining import Actions
from overlap.errors import ConfigError
from overlap.integrations.pairing import Pairing
from overlap.moe.router import Router
from overlap.runtime import Runtime


def dualpipev(
    modules: Sequence[nn.Module],
    runtime: Runtime,
    microbatches: int,
    loss_fn: Callable[..., Tensor],
    **schedule_options: Any,
) -> Any:
    """Make a `torch.distributed.pipelining.ScheduleDualPipeV` whose pairs overlap.

    Call its `step` as PyTorch describes: the inputs and the targets both go to pipeline rank 0.

    Args:
        modules: This rank's two stages. Of a model cut into `2 * pp_size`, they are number
            `pp_rank` and number `2 * pp_size - 1 - pp_rank`. Apply `replicate` or `fully_shard` to
            each, since the ranks of an expert group see different data.
        runtime: With a `pp_size` of at least 2.
        microbatches: How many the batch is cut into, at least `2 * pp_size`.
        loss_fn: Takes the last stage's output and the target.
        **schedule_options: For the schedule. By default it divides gradients by `microbatches`.
    """
    from torch.distributed import pipelining

    count = 2 * runtime.pp_size
    if runtime.mesh is None or runtime.pp_size < 2:
        raise ConfigError("dualpipev needs a runtime with a pp_size of at least 2")
    if len(modules) != 2:
        raise ConfigError(f"each rank of DualPipeV has two stages, not {len(modules)}")
    if microbatches < count:
        raise ConfigError(f"{count} stages need at least {count} micro-batches, not {microbatches}")

    group, numbers = runtime.mesh.get_group("pp"), (runtime.pp_rank, count - 1 - runtime.pp_rank)
    stages: list[Any] = [
        pipelining.PipelineStage(module, number, count, runtime.device, group=group)
        for module, number in zip(modules, numbers, strict=True)
    ]
    schedule = pipelining.ScheduleDualPipeV(stages, microbatches, loss_fn, **schedule_options)
    pairing = Pairing(*modules)
    if runtime.engine not in pairing.engines:  # these stages have no experts
        pairing.engines.append(runtime.engine)
    runtime.engine.modules.update(modules)
    failed = partial(pairing.give_up, where=" in a pipeline step")

    @contextmanager
    def stepping() -> Iterator[None]:
        try:
            with runtime.engine.group.naming_absent_ranks(), pairing.step():
                yield
        except BaseException as error:
            failed(error)
            raise

    Actions(
        schedule,
        stages,
        pair=lambda backward, forward: pairing.run(backward, forward, failed),
        around_step=stepping,
        around_trial=partial(_trial, modules),
    ).install()
    return schedule


@contextmanager
def _trial(modules: Sequence[nn.Module]) -> Iterator[None]:
    """The pass in which the stages learn their shapes must not arm DDP, nor count as load."""
    loads = {
        m: deepcopy(m.load) for root in modules for m in root.modules() if isinstance(m, Router)
    }
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                stack.enter_context(module.no_sync())
        yield
    for router, load in loads.items():
        router.load = load
