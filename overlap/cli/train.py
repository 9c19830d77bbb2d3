"""`overlap train`."""

from contextlib import ExitStack
from pathlib import Path

from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from overlap import files
from overlap.cli import job
from overlap.cli.printing import plain_console
from overlap.config import Config
from overlap.errors import OverlapError
from overlap.experiments import folder as folders
from overlap.experiments import metrics, timeline
from overlap.experiments.data import Text
from overlap.experiments.train import Trainer, check_pipeline
from overlap.integrations import has_checkpoint
from overlap.runtime import Runtime

#: How many lines a log that is no terminal gets in place of the progress bar.
_LOG_LINES = 10


def train(
    arguments: job.Arguments = None,
    nproc: job.Processes = None,
    out: job.Out = None,
    trace: job.Trace = False,
) -> None:
    """Train a byte-level MoE transformer on real text: our small one, or model.transformers."""
    config = job.read_config(arguments, "train.yaml")
    Text(config.train)  # a bad file gets one line here, and not one from each rank
    if (ranks := job.count_ranks(nproc, config)) > 1:
        check_pipeline(config, ranks)
        job.check_division(config, ranks)
        job.run_ranks("train", ranks, arguments, out, trace)

    with job.running(config) as runtime, ExitStack() as held:
        trainer, group = Trainer(config, runtime, trace=trace), runtime.engine.group
        group.require_same({"the size of train.text": len(trainer.text)})
        folder = folders.agreed("train", out, group)
        checkpoint = folder / "checkpoint"
        found = group.gather(runtime.rank == 0 and _claim(checkpoint, held), "claim the folder")[0]
        if isinstance(found, Exception):
            raise found
        if found:
            trainer.resume(checkpoint)
        if runtime.rank == 0:
            _lead(trainer, runtime, config, checkpoint)
        else:
            for _ in trainer.run(checkpoint):
                pass
        if trainer.recording:
            trainer.recording.publish(folder / timeline.TRACE_FILE)
        slowest, seconds = runtime.slowest_rank()
        if runtime.rank == 0 and runtime.ep_size > 1:
            node, network = map(decimal, runtime.counters.bytes_sent.values())
            print(f"Rank 0 sent {node} inside its node and {network} over the network")
            print(f"Rank {slowest} held the others up most, by {seconds:.2f} s")
        if runtime.transport.ranks > 1 and not trace:  # a trace's summary has the line
            loads = trainer.loads()
            if runtime.rank == 0:
                print(f"Load: {loads}")


def _claim(checkpoint: Path, held: ExitStack) -> bool | Exception:
    """Lock the run's folder, and say whether to resume. An error is for all ranks to raise."""
    folder = checkpoint.parent
    try:
        with folders.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            refusal = f"another job is training in {folder}"
            held.enter_context(files.locked(folder / "train.lock", refusal))
        return has_checkpoint(checkpoint)
    except (OverlapError, OSError) as error:
        return error


def _lead(trainer: Trainer, runtime: Runtime, config: Config, checkpoint: Path) -> None:
    """Train, with the log and the progress bar."""
    console = plain_console()
    steps, path = config.train.steps, checkpoint.parent / "metrics.jsonl"
    if trainer.step >= steps:
        console.print(f"{checkpoint} is at step {trainer.step}: raise train.steps to go on")
        return
    folders.prepare(path.parent, config, path.name, extend=trainer.step > 0)
    metrics.rewind(path, trainer.step)
    console.print(f"{runtime}\nTraining on {trainer.text.name} in {trainer.dtype}")
    if trainer.step:
        console.print(f"Resuming after step {trainer.step}, from {checkpoint}")

    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    bar = Progress(*columns, console=console, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("", total=steps, completed=trainer.step)
        for done in trainer.run(checkpoint):
            metrics.append(path, done)
            status = f"loss {done.loss:.4f}  {done.tokens_per_second:,.0f} tokens/s"
            bar.update(task, advance=1, description=status)
            due = done.step in (1, steps) or done.step % -(-steps // _LOG_LINES) == 0
            if due and not console.is_terminal:
                console.print(f"step {done.step}/{steps}  {status}")
    console.print(f"Experts: {trainer.experts_path()}\nWrote {path}")
