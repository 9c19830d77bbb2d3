"""The `overlap` command."""

import sys
import warnings

import torch
import typer

from overlap.cli.bench import bench
from overlap.cli.doctor import doctor
from overlap.cli.inspect import inspect
from overlap.cli.selftest import selftest
from overlap.cli.sweep import sweep
from overlap.cli.train import train
from overlap.cli.tune import tune
from overlap.distributed import rendezvous
from overlap.errors import ConfigError, OverlapError
from overlap.files import NO_ROOM

app = typer.Typer(
    help="Hides a Mixture-of-Experts model's communication behind its computation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train)
app.command()(bench)
app.command()(sweep)
app.command()(tune)
app.command()(inspect)
app.command()(doctor)
app.command()(selftest)


def _is_no_bug(error: Exception) -> bool:
    """Ours, a file that cannot be written, or a lack of memory, for which a CPU has no class."""
    if isinstance(error, OSError):
        return error.filename is not None or error.errno in NO_ROOM
    known = isinstance(error, OverlapError | torch.OutOfMemoryError | MemoryError)
    return known or "can't allocate memory" in str(error)


def main() -> None:
    """Run a command. Our errors are one line: status 2 for a wrong setting, else 1."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="overlap")
    except (OverlapError, RuntimeError, MemoryError, OSError) as error:
        if not _is_no_bug(error):
            raise
        print(f"error: {str(error) or repr(error)}", file=sys.stderr)
        status = 2 if isinstance(error, ConfigError) else 1
        rendezvous.end_job_at_exit(status)
        sys.exit(status)
