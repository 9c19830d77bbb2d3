"""The saves in a checkpoint's folder: beginning one, committing it, and removing old ones.

A save is removed only if it holds our mark and the manifest does not list it. A new save is marked
from its first moment, and an old one just before the commit that drops it. So the manifest's rename
decides everything, and after a kill at any point the next save knows what to tidy up. The mark's
name includes its folder's, so a user's copy of a save is never marked.
"""

import itertools
import os
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from overlap import files
from overlap.errors import CheckpointError
from overlap.integrations.checkpoint.checksums import FileSum, require_sizes
from overlap.integrations.checkpoint.manifest import (
    COPY,
    DATA_FILE,
    FORMAT_VERSION,
    MANIFEST,
    SAVE_NAME,
    Manifest,
)

_LOCK = "checkpoint.lock"
_OTHER_FILES = (COPY, f".{COPY}.draft", ".metadata.tmp")


def _mark(save: Path) -> Path:
    return save / f".discard-{save.name}"


def _number(name: str) -> int:
    return int(name.removeprefix("save-"))


def _saves(folder: Path) -> list[Path]:
    """Whatever has the name of a save, newest first."""
    found = [path for path in folder.iterdir() if SAVE_NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: _number(path.name), reverse=True)


def _current(folder: Path) -> Manifest | None:
    return Manifest.read(folder / MANIFEST) if os.path.lexists(folder / MANIFEST) else None


def advice(folder: Path, besides: str = "") -> str:
    """How to go back to the newest other save that was once committed, if there is one."""
    for save in _saves(folder) if folder.is_dir() else ():
        if save.name != besides and (save / COPY).is_file() and not _mark(save).exists():
            return f". To go back to {save.name}, copy {save / COPY} to {folder / MANIFEST}"
    return ""


def find(path: Path) -> tuple[Path, Manifest]:
    """The save that a path stands for: a checkpoint's newest, or the one that it names."""
    if not os.path.lexists(path / MANIFEST) and (path / COPY).is_file():
        return path, Manifest.read(path / COPY)
    try:
        manifest = Manifest.read(path / MANIFEST)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{advice(path)}") from error
    return path / manifest.data, manifest


def holds_checkpoint(folder: Path) -> bool:
    """Raises if it holds weights that no manifest lists."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        if folder.is_symlink():
            raise CheckpointError(f"{folder} is a link to a folder that is not there") from None
        return False
    if MANIFEST in names or (COPY in names and ".metadata" in names):
        return True
    for save in _saves(folder):
        if (save / ".metadata").exists() and not _mark(save).exists():
            raise CheckpointError(
                f"{save} holds weights, but {folder / MANIFEST} is missing{advice(folder)}. To "
                "start afresh, use another folder"
            )
    return False


def _remove(save: Path) -> None:
    """Only files with the names of ours. The mark goes last, in case this is cut off."""
    for path in list(save.iterdir()):
        if DATA_FILE.fullmatch(path.name) or path.name in _OTHER_FILES:
            path.unlink()
    _mark(save).unlink()
    save.rmdir()


def _tidy(folder: Path) -> None:
    manifest = _current(folder)
    kept = manifest.saves if manifest else []
    for save in _saves(folder):
        with suppress(OSError):  # such as a user's own file in it
            if save.name in kept:
                _mark(save).unlink()
            elif _mark(save).exists():
                _remove(save)


class Ticket(NamedTuple):
    """Tells the other ranks where rank 0's new save is, and lets them see that it is the same."""

    name: str
    token: str

    def locate(self, folder: Path) -> Path:
        """The save in this rank's `folder`."""
        save = folder / self.name
        with suppress(OSError):
            os.listdir(folder)  # NFS then forgets that the name was absent
            if _mark(save).read_text() == self.token:
                return save
        raise CheckpointError(
            f"{folder.absolute()} is not the folder that rank 0 writes to. Give every rank the "
            "same folder, on a file system that all of them see"
        )


class Draft:
    """A new save, on rank 0. It holds the folder's lock until it is closed."""

    def __init__(self, folder: Path, extra: dict[str, Any], keep: int) -> None:
        self._folder, self._extra, self._keep = folder, extra, keep
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            undo.enter_context(files.locked(folder / _LOCK, "another job is saving there"))
            self._before = before = _current(folder)
            # Chosen before tidying: ranks of a killed job may still be writing to its save.
            numbers = itertools.count(_number(before.data) + 1 if before else 1)
            paths = (folder / f"save-{number}" for number in numbers)
            self._save = save = next(path for path in paths if not os.path.lexists(path))
            _tidy(folder)
            undo.callback(self._clean_up)
            self.ticket = Ticket(save.name, uuid.uuid4().hex)
            save.mkdir()
            with files.naming(save):
                _mark(save).write_text(self.ticket.token)
            files.sync(_mark(save))
            self._undo = undo.pop_all()

    def commit(self, sums: dict[str, FileSum]) -> None:
        """Make this save the checkpoint, if all its files can be seen from here."""
        folder, before = self._folder, self._before
        require_sizes(self._save, sums)
        earlier = [name for name in before.saves if (folder / name).is_dir()] if before else []
        older, dropped = earlier[: self._keep - 1], earlier[self._keep - 1 :]
        text = Manifest(
            version=FORMAT_VERSION, data=self._save.name, extra=self._extra, older=older, files=sums
        ).text()
        files.replace_file(self._save / COPY, text)
        if before and before.version == 1 and before.data in older:
            files.replace_file(folder / before.data / COPY, before.text())
        for save in (folder / name for name in dropped):
            if not save.is_symlink():  # the user has moved it away, to keep it
                with suppress(PermissionError):  # or has protected it
                    _mark(save).touch()
        files.sync(self._save)
        files.sync(folder)
        files.replace_file(folder / MANIFEST, text)
        files.sync(folder)

    def close(self) -> None:
        """Remove the saves that were dropped, or this one if it was not committed."""
        self._undo.close()

    def _clean_up(self) -> None:
        with suppress(OSError):
            self._save.rmdir()  # if there was no room even for the mark
        with suppress(OSError, CheckpointError):  # the next save tries again
            _tidy(self._folder)
