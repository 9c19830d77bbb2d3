"""`overlap sweep`."""

from typing import Any

import torch
import typer

from overlap.cli import job
from overlap.config import LINKS, Config
from overlap.experiments.sweep import session
from overlap.schedulers.costs import BUDGETS, EVEN_CHUNKS


def sweep(
    arguments: job.Arguments = None, nproc: job.Processes = None, out: job.Out = None
) -> None:
    """Time every combination of the sweep: section, and recommend one. The same --out resumes."""
    job.make_room_for_streams()
    config = job.begin_experiment("sweep", arguments, nproc, out)
    config = config.model_copy(update={"sweep": config.sweep or _default(config, arguments)})
    with job.experiment("sweep", config, out) as running:
        results = session.sweep(config, running)
    if not any(result.times for result in results):
        raise typer.Exit(1)


def _default(config: Config, arguments: list[str] | None) -> dict[str, list[Any]]:
    """The first knob that is not set by hand; for a named model in a mirror, on every link."""
    runtime = config.runtime
    on_gpu = torch.cuda.is_available() and runtime.device != "cpu"
    knobs = [*[("runtime.comm_sms", BUDGETS)] * on_gpu, ("runtime.chunks", EVEN_CHUNKS)]
    free = [(key, list(values)) for key, values in knobs if not job.sets(arguments, key)]
    open_link = runtime.transport == "peer" and not job.sets(arguments, "runtime.link_gb_s")
    if (
        on_gpu
        and config.model.transformers
        and runtime.mirror
        and open_link
        and not runtime.link_gb_s
    ):
        return {"runtime.link_gb_s": sorted(set(LINKS.values())), **dict(free[:1])}
    return dict(free[:1])
