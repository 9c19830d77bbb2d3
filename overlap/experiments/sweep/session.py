"""A whole sweep or search, with its files and what it prints. Commands and functions share it."""

import rich.box
import rich.table
from rich.console import Console

from overlap import config_file
from overlap.config import KNOBS, Config, RuntimeConfig
from overlap.experiments import folder
from overlap.experiments.bench import setting
from overlap.experiments.sweep import recommendation, report
from overlap.experiments.sweep.results import Result, write_csv
from overlap.experiments.sweep.runner import Job, Sweep
from overlap.experiments.sweep.tuner import Search, Trial
from overlap.files import replace_file

_WIDEST = 400


def _console(job: Job) -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=job.group.rank > 0
    )


def sweep(config: Config, job: Job) -> list[Result]:
    """Time every point of `config.sweep`, and write the results and the report."""
    console, work, table = _console(job), Sweep(config, job), job.folder / "results.csv"
    resumes = job.own_step is None
    job.lead(
        lambda: folder.prepare(job.folder, config, table.name, resume=resumes, only=job.sections),
        "prepare the folder",
    )
    planned, left = len(work.points), len(work.left())
    hint = f". If this is interrupted, add --out {job.folder} to resume" * resumes
    console.print(f"{planned} point(s){hint}")
    try:
        for number, result in enumerate(work.run(), planned - left + 1):
            outcome = result.error or f"{result.step.median:.2f} ms, {result.speed_up:.2f}x"
            name = recommendation.label(result.sweep) or "the given settings"
            console.print(f"[{number}/{planned}] {name}: {outcome.splitlines()[0]}")
            job.lead(lambda: write_csv(table, work.results), "write the results")
    except BaseException:
        if job.group.rank == 0 and work.results:  # alone, since the others may have gone
            _conclude(console, config, work.results, planned, job)
        raise
    job.lead(lambda: _conclude(console, config, work.results, planned, job), "write the report")
    return work.results


def _conclude(
    console: Console, config: Config, results: list[Result], planned: int, job: Job
) -> None:
    for title, points in recommendation.by_workload(results).items():
        found = recommendation.judge(points)
        grid = report.grid(points, found.choice)
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
        for column in grid.columns:
            table.add_column(column, justify="right")
        for row in grid.rows:
            table.add_row(*row.cells, *["failed"] * bool(row.error), style="bold" * row.chosen)
        needed = console.measure(table, options=console.options.update(width=_WIDEST)).maximum
        console.width = max(console.width, needed)  # a cut figure is worse than a long line
        console.print(f"\n{title}", table, f"{found.advice}. {found.reason}", sep="\n")
        if found.choice and found.choice.loads:
            console.print(f"Load: {found.choice.loads}")
    write_csv(job.folder / "results.csv", results)
    replace_file(job.folder / "report.html", report.page(config, results, planned, job.sections))
    console.print("", *report.caveats(results), sep="\n")
    console.print(f"Wrote {job.folder / 'results.csv'} and {job.folder / 'report.html'}")


def tune(config: Config, job: Job) -> RuntimeConfig:
    """Search from `config.runtime` on. `tuned.yaml` is written again after each candidate."""
    console, path, trials = _console(job), job.folder / "tuned.yaml", list[Trial]()
    with job.open(config) as harness:
        if harness.runtime.transport.ranks == 1:
            console.print(recommendation.NOTHING_SENT)
        if job.device.type != "cuda":
            console.print("These are CPU ranks: SM budgets have no effect, and are not searched")
        job.lead(
            lambda: folder.prepare(job.folder, config, path.name, only=job.sections),
            "prepare the folder",
        )
        search = Search(harness, config.runtime, config.tune.seconds)

        def save() -> None:
            if search.best is not None:
                notes = [f"Tuned on {job.group.size} x {setting.card(job.device)}.", *trials]
                # A user's error may hold what YAML does not allow, even in a comment.
                header = "".join(f"# {ascii(str(note))[1:-1]}\n" for note in notes)
                tuned = config.model_copy(update={"runtime": search.best, "sweep": {}})
                replace_file(path, header + config_file.dump(tuned, job.sections))

        try:
            for trial in search.trials():
                trials.append(trial)
                console.print(str(trial))
                job.lead(save, "write the settings")
        except BaseException:
            if job.group.rank == 0:
                save()
            raise
        job.lead(save, "write the settings")
    assert search.best is not None
    if search.out_of_time:
        console.print(f"Stopped after tune.seconds, {config.tune.seconds:g}")
    chosen = recommendation.label({key: getattr(search.best, key) for key in KNOBS})
    console.print(f"Best: {chosen}\nWrote {path}")
    return search.best
