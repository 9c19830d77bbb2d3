"""`overlap selftest`."""

from pathlib import Path
from typing import Annotated

import typer

from overlap.cli import job, printing
from overlap.config import Config
from overlap.distributed import rendezvous
from overlap.errors import ConfigError
from overlap.experiments import folder
from overlap.experiments import selftest as steps
from overlap.experiments.doctor import Finding, examine
from overlap.experiments.sweep.runner import Job
from overlap.files import replace_file

_ROUNDS = {"cuda": 2000, "cpu": 50}
Rounds = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The calls of each soak: 2000 on GPUs, 50 on CPUs."),
]


def _prepared(started: Job, config: Config) -> Path | None:
    """Rank 0 writes the report."""
    return None if started.group.rank else folder.prepare(started.folder, config, "selftest.txt")


def selftest(
    arguments: job.Arguments = None,
    nproc: job.Processes = None,
    out: job.Out = None,
    rounds: Rounds = None,
) -> None:
    """Check and time every transport on a cluster, and write one file for a report."""
    config = job.read_config(arguments, "selftest.yaml")
    if config.runtime.mirror:
        raise ConfigError("runtime.mirror: selftest is for real ranks; doctor checks a mirror")
    if (ranks := job.count_ranks(nproc, config)) > 1:
        option = [f"--rounds={rounds}"] if rounds else []
        job.run_ranks("selftest", ranks, [*(arguments or []), *option], out)
    if rendezvous.size() == 1:
        raise ConfigError("selftest needs several ranks: start it by a launcher, or add --nproc")

    job.make_room_for_streams()
    console = printing.plain_console(record=True)
    findings = printing.show_findings(console, examine(config))
    with job.experiment("selftest", config, out) as started:
        console.quiet = started.group.rank > 0
        path = started.group.together(lambda: _prepared(started, config), "make the folder")

        def save() -> None:
            if path:
                replace_file(path, console.export_text(clear=False))

        save()  # after each step too, so that a job that hangs or is killed leaves its report
        for line in steps.run(config, started.device, rounds or _ROUNDS[started.device.type]):
            if isinstance(line, Finding):
                findings += printing.show_findings(console, [line])
            else:
                printing.show_table(console, line)
                console.print()
            save()
        console.print(printing.count_problems(findings))
        save()
    if path:
        console.print(f"Wrote {path}")
        printing.fail_on_a_problem(findings)
