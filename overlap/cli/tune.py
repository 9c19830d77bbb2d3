"""`overlap tune`."""

from overlap.cli import job
from overlap.experiments.sweep import session


def tune(arguments: job.Arguments = None, nproc: job.Processes = None, out: job.Out = None) -> None:
    """Search the SM budget, the chunks, the partition and the pacing, and write tuned.yaml."""
    job.make_room_for_streams()
    config = job.begin_experiment("tune", arguments, nproc, out)
    with job.experiment("tune", config, out) as running:
        session.tune(config, running)
