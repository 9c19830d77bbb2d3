"""`overlap sweep`."""

from pathlib import Path

import rich.box
import rich.table
import torch
import typer
from rich.console import Console

from overlap.cli import job
from overlap.config import Config
from overlap.experiments.sweep import recommendation, report, runner
from overlap.experiments.sweep.results import Result, write_csv
from overlap.files import replace_file
from overlap.schedulers.costs import BUDGETS, CHUNKS

#: What is swept if the config does not say.
_BUDGETS = {"runtime.comm_sms": list(BUDGETS)}
_CHUNKS = {"runtime.chunks": list(CHUNKS)}
_WIDEST = 400


def sweep(
    arguments: job.Arguments = None, nproc: job.Processes = None, out: job.Out = None
) -> None:
    """Time every combination of the sweep: section, and recommend one. The same --out resumes."""
    job.make_room_for_streams()
    config = job.begin_experiment("sweep", arguments, nproc, out)
    config = config.model_copy(update={"sweep": config.sweep or _default(config, arguments or [])})
    with job.coordinating(config) as runtime:
        console = Console(markup=False, highlight=False, soft_wrap=True, quiet=runtime.rank > 0)
        folder = job.folder_for("sweep", out)
        work = runner.Sweep(config, runtime, folder)
        if runtime.rank == 0:
            job.prepare(folder, config, "results.csv", resume=True)
        planned, left = len(work.points), len(work.left())
        console.print(f"{planned} point(s). If this is interrupted, add --out {folder} to resume")
        try:
            for number, result in enumerate(work.run(), planned - left + 1):
                outcome = result.error or f"{result.step.median:.2f} ms, {result.speed_up:.2f}x"
                name = recommendation.label(result.sweep)
                console.print(f"[{number}/{planned}] {name}: {outcome.splitlines()[0]}")
                if runtime.rank == 0:
                    write_csv(folder / "results.csv", work.results)
        finally:
            if runtime.rank == 0 and work.results:
                _conclude(console, config, work.results, planned, folder)
        # A rank that fails ends the others.
        runtime.engine.group.gather(None, "wait for the report")
    if not any(result.times for result in work.results):
        raise typer.Exit(1)


def _default(config: Config, arguments: list[str]) -> dict[str, list[int]]:
    """The first that the command line has not set by hand."""
    on_gpu = torch.cuda.is_available() and config.runtime.device != "cpu"
    given = {argument.partition("=")[0].strip() for argument in arguments}
    return next((one for one in [*[_BUDGETS] * on_gpu, _CHUNKS] if given.isdisjoint(one)), {})


def _conclude(
    console: Console, config: Config, results: list[Result], planned: int, folder: Path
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
    write_csv(folder / "results.csv", results)
    replace_file(folder / "report.html", report.page(config, results, planned))
    console.print("", *report.caveats(results), sep="\n")
    console.print(f"Wrote {folder / 'results.csv'} and {folder / 'report.html'}")
