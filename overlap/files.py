"""Writing files so that a kill, a full disk or a second writer loses nothing."""

import errno
import fcntl
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from overlap.errors import CheckpointError

#: A full disk, a used-up quota, and a limit on a file's size.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Give `path` to an `OSError` that names no file, as that of a failed `write` does not."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def drafted(path: Path, content: str | bytes) -> Iterator[None]:
    """Write `content` beside `path`, run the context, and then rename it to `path`."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with naming(path):
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(draft)
        yield
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def replace_file(path: Path, content: str | bytes) -> None:
    """Whatever happens, `path` holds all of its old content or all of the new."""
    with drafted(path, content):
        pass


def append_line(path: Path, line: str) -> None:
    """Add the whole line or nothing. A last line that a kill has cut short is ended first."""
    with naming(path), path.open("a+b", buffering=0) as file:
        size = file.tell()
        file.seek(max(0, size - 1))
        rest = b"\n" * (file.read() not in (b"", b"\n")) + line.encode() + b"\n"
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock file `path`, or raise `refusal`. The lock ends with its process."""
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(f"{refusal}: it holds {path}") from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                warnings.warn(
                    f"the file system of {path.parent} has no locks, so a second job that writes "
                    "there is not noticed",
                    stacklevel=1,
                )
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # its last holder removed it after we had opened it
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return
