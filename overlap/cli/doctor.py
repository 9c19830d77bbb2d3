"""`overlap doctor`."""

import typer

from overlap.cli import job
from overlap.distributed import rendezvous
from overlap.experiments.doctor import Level, examine


def doctor(arguments: job.Arguments = None, nproc: job.Processes = None) -> None:
    """Check this machine, or under a launcher the cluster. Exits with 1 if something is wrong."""
    config = job.read_config(arguments, "doctor.yaml")
    if (ranks := job.count_ranks(nproc, config)) > 1:
        job.run_ranks("doctor", ranks, arguments, None)

    levels = []
    for topic, text, level, advice in examine(config):
        line = f"{level.value:8}{topic + ':':15} {text}"
        print(line + f"\n{'':24}{advice}" * bool(advice), flush=True)
        levels.append(level)
    if problems := levels.count(Level.PROBLEM):
        print(f"{problems} problem{'s' * (problems > 1)}", flush=True)
        rendezvous.end_job_at_exit(1)
        raise typer.Exit(1)
    if levels:
        print("No problems")
