"""Training text, as bytes."""

import os
import re
import stat
import warnings
import weakref
import zlib

import numpy as np
import torch
from torch import Tensor

from overlap.config import TrainConfig
from overlap.errors import ConfigError, OverlapError

#: How files begin whose bytes a model could not learn from.
_PACKED = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "Parquet": rb"PAR1\x15",
}
#: A byte-order mark, or Latin letters with zeros between them.
_WIDE = rb"\xff\xfe|(\x00\x00)?\xfe\xff|\x00{0,3}([\t-~]\x00{1,3}){8}"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Text:
    """Random windows of a file, which are read as needed, so it may be larger than memory.

    A step's batch depends on the seed and the step alone, and not on the number of ranks.
    """

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        if config.text is None:
            from pydoc_data.topics import topics

            self.name = "Python's reference manual"
            self._manual = "\n".join(topics.values()).encode()
            self._size = len(self._manual)
            self._require(self._size)
            return
        plain = config.text.isprintable() and config.text.strip()
        self.name = config.text if plain else repr(config.text)
        path = os.path.expanduser(config.text)
        try:
            status = os.stat(path)  # first, since opening a pipe waits for its writer
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
                raise ConfigError(f"train.text: {self.name} is {kind}; put the text in one file")
            with open(path, "rb") as file:
                self._check_format(file.read(64))
                self._require(status.st_size)
                self._size, self._file = status.st_size, os.dup(file.fileno())
                weakref.finalize(self, os.close, self._file)
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ConfigError(f"train.text: cannot read {self.name}: {reason}") from None

    def __len__(self) -> int:
        return self._size

    def fingerprint(self) -> int:
        """A checksum of samples from all over the text, which tells it from others of its size."""
        starts = range(0, self._size, max(_SAMPLE_BYTES, self._size // _SAMPLES))
        samples = (self._read(start, min(_SAMPLE_BYTES, self._size - start)) for start in starts)
        return zlib.crc32(b"".join(samples))

    def _read(self, start: int, count: int) -> bytes:
        """Not through a mapping, which gives SIGBUS if the file has shrunk."""
        if self._config.text is None:
            return self._manual[start : start + count]
        try:
            found, size = os.pread(self._file, count, start), os.fstat(self._file).st_size
        except OSError as error:
            raise OverlapError(f"train.text: cannot read {self.name}: {error.strerror}") from None
        if len(found) < count or size < self._size:
            raise OverlapError(
                f"train.text: {self.name} was cut from {self._size} to {size} bytes during the run"
            )
        return found

    def _check_format(self, head: bytes) -> None:
        for kind, start in _PACKED.items():
            if re.match(start, head):
                raise ConfigError(f"train.text: {self.name} is packed as {kind}; extract its text")
        if re.match(_WIDE, head):
            warnings.warn(
                f"train.text: {self.name} looks like UTF-16 or UTF-32. It is read as bytes, whose "
                "zeros make the loss look low; save it as UTF-8",
                stacklevel=1,
            )

    def _require(self, size: int) -> None:
        if size <= self._config.seq_len:
            raise ConfigError(
                f"train.text: {self.name} has {size} bytes, but train.seq_len "
                f"{self._config.seq_len} needs at least {self._config.seq_len + 1}"
            )

    def batch(self, step: int, rank: int, ranks: int) -> Tensor:
        """This rank's share of a step's sequences, [batch, seq_len + 1]. It may be empty."""
        config = self._config
        random = np.random.default_rng([config.seed, step])
        starts = random.integers(self._size - config.seq_len, size=config.global_batch)
        mine = np.array_split(starts, ranks)[rank]
        read = b"".join(self._read(start, config.seq_len + 1) for start in mine.tolist())
        windows = np.frombuffer(read, np.uint8).reshape(len(mine), config.seq_len + 1)
        return torch.from_numpy(windows.astype(np.int64))
