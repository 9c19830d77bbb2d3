"""The folder that a run writes to."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from overlap import config_file, files
from overlap.config import Config
from overlap.distributed import Group
from overlap.errors import ConfigError


def named(command: str, out: Path | None) -> Path:
    """Where the results go. A job that torchrun may restart has to find its folder again."""
    job = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and job != "none"
    name = re.sub(r"[^\w.-]", "_", job) if restarts else time.strftime("%Y%m%d-%H%M%S")
    return out or Path("runs") / f"{command}-{name}"


def agreed(command: str, out: Path | None, group: Group) -> Path:
    """The first rank's name for it, since the ranks' clocks differ. Every rank calls it."""
    return group.gather(named(command, out), "name the folder")[0]


def prepare(
    folder: Path,
    config: Config,
    results: str,
    *,
    resume: bool = False,
    extend: bool = False,
    only: Sequence[str] | None = None,
) -> Path:
    """Make the folder and write the config. Returns the path for `results`.

    The files of an earlier run there are kept, under numbered names, unless this one may `resume`
    it and has the same config. If this run will `extend` the results, they also stay in place.
    With `only`, just those sections of the config are written.
    """
    path, settings = folder / results, folder / "config.yaml"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if resume and _holds(settings, config):
            return path
        number = 1
        while _numbered(path, number).exists() or _numbered(settings, number).exists():
            number += 1
        # Whatever needs room on the disk comes before the first rename.
        with files.drafted(settings, config_file.dump(config, only)):
            if path.exists() and extend:
                files.replace_file(_numbered(path, number), path.read_bytes())
            elif path.exists():
                path.rename(_numbered(path, number))
            if settings.exists():
                settings.rename(_numbered(settings, number))
    return path


def _numbered(path: Path, number: int) -> Path:
    return path.with_suffix(f".{number}{path.suffix}")


def _holds(path: Path, config: Config) -> bool:
    """By meaning, since an earlier release wrote fewer keys."""
    try:
        return config_file.dump(config_file.load(path)) == config_file.dump(config)
    except ConfigError:
        return False


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """A folder that cannot be written is a wrong setting, unless its disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in files.NO_ROOM:
            raise
        raise ConfigError(f"--out: cannot write to {folder}: {error.strerror}") from None
