"""Checksums of a save's files, block by block, so that ranks and threads can share the checking."""

import io
import os
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel

from overlap.errors import CheckpointError
from overlap.files import naming

#: Part of the format.
BLOCK_BYTES = 2**26
#: Small enough to be hashed while it is still in the core's cache.
_READ_BYTES = 2**19
_MOST_THREADS = 8


def digest(data: Any) -> str:
    """The checksum of a buffer."""
    return xxhash.xxh3_64_hexdigest(data)


class FileSum(BaseModel):
    """A file's size, and the checksum of each of its blocks."""

    size: int
    xxh3: list[str]


class SummingFile(io.RawIOBase):
    """Passes writes on to `file`, and checksums them on the way."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file, self._size = file, 0
        self._blocks: list[xxhash.xxh3_64] = []
        #: `torch.save` replaces the error of a failed write by one of its own.
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest, before = memoryview(data), self._size
        rest = rest.cast("B") if rest.nbytes else memoryview(b"")
        while rest:
            if (used := self._size % BLOCK_BYTES) == 0:
                self._blocks.append(xxhash.xxh3_64())
            part = rest[: BLOCK_BYTES - used]
            try:
                self._file.write(part)
            except OSError as error:
                self.failure = self.failure or error
                raise
            self._blocks[-1].update(part)
            self._size, rest = self._size + len(part), rest[len(part) :]
        return self._size - before

    def tell(self) -> int:
        return self._size

    def sum(self) -> FileSum:
        """Of all that has been written."""
        return FileSum(size=self._size, xxh3=[block.hexdigest() for block in self._blocks])


def require_sizes(folder: Path, files: Mapping[str, FileSum]) -> None:
    """Raise unless each file is there, with its size."""
    for name, expected in files.items():
        path, kind = folder / name, "shard" if name.endswith(".distcp") else "file"
        if not path.is_file():
            raise CheckpointError(f"the {kind} {path} is missing")
        if (size := path.stat().st_size) != expected.size:
            raise CheckpointError(f"the {kind} {path} has {size} bytes, not {expected.size}")


def verify(folder: Path, files: Mapping[str, FileSum], rank: int, ranks: int) -> None:
    """Check this rank's share of the blocks."""

    def check(block: tuple[str, int]) -> None:
        name, number = block
        path, start, found = folder / name, number * BLOCK_BYTES, xxhash.xxh3_64()
        buffer, left = memoryview(bytearray(_READ_BYTES)), BLOCK_BYTES
        with naming(path), path.open("rb", buffering=0) as file:
            file.seek(start)
            while count := file.readinto(buffer[:left]):
                found.update(buffer[:count])
                left -= count
        if found.hexdigest() != files[name].xxh3[number]:
            end = min(start + BLOCK_BYTES, files[name].size)
            raise CheckpointError(f"{path} is damaged: bytes {start} to {end} fail their checksum")

    blocks = [(name, number) for name in files for number in range(len(files[name].xxh3))]
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        list(threads.map(check, blocks[rank::ranks]))


def verify_archives(folder: Path, parts: Iterable[tuple[str, int, int]]) -> None:
    """Version 1 has no checksums of ours, but each part is a zip archive, which has CRCs."""
    for name, start, length in parts:
        with naming(path := folder / name), path.open("rb") as file:
            file.seek(start)
            content = file.read(length)
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                for member in archive.infolist():
                    if member.CRC:  # `torch.save` can be told to leave them out
                        archive.read(member)
        except Exception as error:  # zipfile has many ways to fail on broken headers
            raise CheckpointError(f"{path} is damaged near byte {start}: {error}") from error
