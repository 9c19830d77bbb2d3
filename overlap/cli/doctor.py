"""`overlap doctor`."""

from overlap.cli import job, printing
from overlap.experiments.doctor import examine


def doctor(arguments: job.Arguments = None, nproc: job.Processes = None) -> None:
    """Check this machine, or under a launcher the cluster. Exits with 1 if something is wrong."""
    config = job.read_config(arguments, "doctor.yaml")
    if (ranks := job.count_ranks(nproc, config)) > 1:
        job.run_ranks("doctor", ranks, arguments, None)

    console = printing.plain_console()
    findings = printing.show_findings(console, examine(config))
    if findings:
        console.print(printing.count_problems(findings))
    printing.fail_on_a_problem(findings)
