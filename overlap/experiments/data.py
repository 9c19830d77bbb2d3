"""Training text, as bytes."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from overlap.config import TrainConfig
from overlap.errors import ConfigError


class Text:
    """Random windows of a file, which is mapped and so may be larger than memory.

    A step's batch depends on the seed and the step alone, and not on the number of ranks.
    """

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        if config.text is None:
            from pydoc_data.topics import topics

            self.name = "Python's reference manual"
            self._bytes = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
            self._require(len(self._bytes))
            return
        self.name, path = config.text, Path(os.path.expanduser(config.text))
        try:
            with path.open("rb") as file:
                self._require(os.fstat(file.fileno()).st_size)
                self._bytes = np.memmap(file, np.uint8, "r")
        except OSError as error:
            raise ConfigError(f"train.text: cannot read {path}: {error.strerror}") from None

    def __len__(self) -> int:
        return len(self._bytes)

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
        starts = random.integers(len(self._bytes) - config.seq_len, size=config.global_batch)
        mine = np.array_split(starts, ranks)[rank]
        windows = self._bytes[mine[:, None] + np.arange(config.seq_len + 1)]
        return torch.from_numpy(windows.astype(np.int64))
