"""Compiled kernels on disk. The cache only saves time: any fault in it means compiling again."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from overlap.cuda import compiler

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """Where the kernels are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "overlap"


def cubin(source: compiler.Source, architecture: str) -> bytes:
    """The machine code of `source`."""
    name = f"{source.entry}-{source.fingerprint(architecture)}"
    return kept(name, partial(source.compile, architecture))


def kept(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from the disk if a whole copy is there."""
    path = directory() / f"{name}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    code = make()
    _publish(path, hashlib.sha256(code).digest() + code)
    return code


def _publish(path: Path, content: bytes) -> None:
    """Write by rename, so that ranks that race each other never see a part of a file."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
