"""`overlap train`."""

import json
import math
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from overlap.cli import job
from overlap.config import Config
from overlap.experiments import timeline
from overlap.experiments.data import Text
from overlap.experiments.train import Trainer, check_pipeline
from overlap.integrations.checkpoint import MANIFEST
from overlap.runtime import Runtime

#: How many lines a log that is no terminal gets in place of the progress bar.
_LOG_LINES = 10


def train(
    arguments: job.Arguments = None,
    nproc: job.Processes = None,
    out: job.Out = None,
    trace: job.Trace = False,
) -> None:
    """Train a small byte-level MoE transformer on real text."""
    config = job.read_config(arguments, "train.yaml")
    Text(config.train)  # a bad file gets one line here, and not one from each rank
    if (ranks := job.count_ranks(nproc, config)) > 1:
        check_pipeline(config, ranks)
        job.check_division(config, ranks)
        job.run_ranks("train", ranks, arguments, out, trace)

    with job.running(config) as runtime:
        trainer, group = Trainer(config, runtime, trace=trace), runtime.engine.group
        group.require_same({"the size of train.text": len(trainer.text)})
        folder = group.gather(job.folder_for("train", out), "name the folder")[0]
        checkpoint = folder / "checkpoint"
        if group.gather((checkpoint / MANIFEST).exists(), "look for a checkpoint")[0]:
            trainer.resume(checkpoint)
        if runtime.rank == 0:
            _lead(trainer, runtime, config, checkpoint)
        else:
            for _ in trainer.run(checkpoint):
                pass
        timelines = group.gather(trainer.timeline, "collect the traces")
        if runtime.rank == 0 and any(timelines):
            path = folder / timeline.TRACE_FILE
            timeline.write(path, {f"rank {rank}": one for rank, one in enumerate(timelines)})
            print(f"Wrote {path}")
        slowest, seconds = runtime.slowest_rank()
        if runtime.rank == 0 and runtime.ep_size > 1:
            node, network = map(decimal, runtime.counters.bytes_sent.values())
            print(f"Rank 0 sent {node} inside its node and {network} over the network")
            print(f"Rank {slowest} held the others up most, by {seconds:.2f} s")


def _lead(trainer: Trainer, runtime: Runtime, config: Config, checkpoint: Path) -> None:
    """Train, with the log and the progress bar."""
    console = Console(markup=False, highlight=False, soft_wrap=True)
    steps, path = config.train.steps, checkpoint.parent / "metrics.jsonl"
    if trainer.step >= steps:
        console.print(f"{checkpoint} is at step {trainer.step}: raise train.steps to go on")
        return
    done = (
        path.read_text().splitlines(True)[: trainer.step] if trainer.step and path.exists() else []
    )
    job.prepare(path.parent, config, path.name)
    console.print(f"{runtime}\nTraining on {trainer.text.name} in {trainer.dtype}")
    if trainer.step:
        console.print(f"Resuming after step {trainer.step}, from {checkpoint}")

    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    bar = Progress(*columns, console=console, disable=not console.is_terminal)
    with bar, path.open("w", buffering=1) as log:
        log.writelines(done)
        task = bar.add_task("", total=steps, completed=trainer.step)
        for metrics in trainer.run(checkpoint):
            # JSON has no NaN.
            line = {k: v if math.isfinite(v) else None for k, v in asdict(metrics).items()}
            log.write(json.dumps(line) + "\n")
            status = f"loss {metrics.loss:.4f}  {metrics.tokens_per_second:,.0f} tokens/s"
            bar.update(task, advance=1, description=status)
            due = metrics.step in (1, steps) or metrics.step % -(-steps // _LOG_LINES) == 0
            if due and not console.is_terminal:
                console.print(f"step {metrics.step}/{steps}  {status}")
    console.print(f"Experts: {trainer.experts_path()}\nWrote {path}")
