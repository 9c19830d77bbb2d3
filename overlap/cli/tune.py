"""`overlap tune`."""

from rich.console import Console

from overlap import config_file
from overlap.cli import job
from overlap.experiments.bench import setting
from overlap.experiments.sweep.harness import KNOBS, Harness
from overlap.experiments.sweep.recommendation import NOTHING_SENT
from overlap.experiments.sweep.tuner import Search
from overlap.files import replace_file


def tune(arguments: job.Arguments = None, nproc: job.Processes = None, out: job.Out = None) -> None:
    """Search the SM budget, the chunks, the partition and the pacing, and write tuned.yaml."""
    job.make_room_for_streams()
    config = job.begin_experiment("tune", arguments, nproc, out)
    with job.coordinating(config) as runtime, Harness(config) as harness:
        console = Console(markup=False, highlight=False, soft_wrap=True, quiet=runtime.rank > 0)
        if harness.base.transport.ranks == 1:
            console.print(NOTHING_SENT)
        search, card = Search(config, harness), setting.card(runtime.device)
        path = (
            job.prepare(job.folder_for("tune", out), config, "tuned.yaml")
            if not runtime.rank
            else None
        )
        if runtime.device.type != "cuda":
            console.print("These are CPU ranks: SM budgets have no effect, and are not searched")

        def save() -> None:
            if path is not None and search.checked:
                header = f"# Tuned on {runtime.world_size} x {card}.\n"
                replace_file(path, header + config_file.dump(search.best))

        try:
            for trial in search.trials():
                outcome = trial.error
                if trial.ms and trial.best_ms:
                    kept = getattr(trial.best.runtime, trial.key) == trial.value
                    outcome = f"{trial.ms.median:.2f} ms against {trial.best_ms.median:.2f}"
                    outcome += ", kept" * kept
                console.print(f"{trial.key}={trial.value}: {outcome}")
                save()
        finally:
            save()
    if search.out_of_time:
        console.print(f"Stopped after tune.seconds, {config.tune.seconds:g}")
    chosen = (f"{key}={getattr(search.best.runtime, key)}" for key in KNOBS)
    console.print(f"Best: {' '.join(chosen)}\nWrote {path}")
