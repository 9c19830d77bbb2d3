"""How the commands show tables and findings."""

from collections.abc import Iterable, Sequence

import rich.box
import rich.table
import typer
from rich.console import Console

from overlap.distributed import rendezvous
from overlap.experiments.bench import Table
from overlap.experiments.doctor import Finding, Level


def plain_console(*, record: bool = False) -> Console:
    """It prints text as it is."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, record=record)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show_table(console: Console, table: Table) -> None:
    """Its rows, and then its summary and notes."""
    names = list(dict.fromkeys(name for row in table.rows for name in row.figures))
    grid = rich.table.Table(table.title, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for name in ("ms", "range", *names):
        grid.add_column(name, justify="right")
    for row in table.rows:
        figures = (_number(row.figures[name]) if name in row.figures else "" for name in names)
        spread = f"{row.ms.low:.2f} - {row.ms.high:.2f}"
        grid.add_row(row.name, f"{row.ms.median:.2f}", spread, *figures)
    console.print()
    console.print(grid if table.rows else f" {table.title}")
    for line in (*(f"{name}: {value:.3f}" for name, value in table.summary.items()), *table.notes):
        console.print(f" {line}")


def show_findings(console: Console, findings: Iterable[Finding]) -> list[Finding]:
    """Each as it comes: a line, and another for any advice. Returns them."""
    shown = []
    for finding in findings:
        topic, text, level, advice = finding
        console.print(f"{level.value:8}{topic + ':':15} {text}")
        if advice:
            console.print(f"{'':24}{advice}")
        shown.append(finding)
    return shown


def count_problems(findings: Sequence[Finding]) -> str:
    """The last line of a report."""
    problems = sum(finding.level is Level.PROBLEM for finding in findings)
    return f"{problems or 'No'} problem{'s' * (problems != 1)}"


def fail_on_a_problem(findings: Sequence[Finding]) -> None:
    """End the whole job with status 1."""
    if any(finding.level is Level.PROBLEM for finding in findings):
        rendezvous.end_job_at_exit(1)
        raise typer.Exit(1)
