"""Rows with their picks: what an exchange moves."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_ALIGNMENT = 256


@dataclass(frozen=True, slots=True)
class Rows:
    """`x` is [rows, hidden]; `ids` and `weights` are [rows, top_k], where an exchange has them."""

    x: Tensor
    ids: Tensor | None = None
    weights: Tensor | None = None

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "Rows":
        return Rows(
            self.x[rows],
            None if self.ids is None else self.ids[rows],
            None if self.weights is None else self.weights[rows],
        )

    def tensors(self) -> list[Tensor]:
        """Those of the three that are there."""
        return [part for part in (self.x, self.ids, self.weights) if part is not None]


@dataclass(frozen=True, slots=True)
class Format:
    """The shape of one row, and which of its picks' ids and weights travel with it."""

    dtype: torch.dtype
    hidden: int
    top_k: int
    ids: bool = False
    weights: bool = False

    @classmethod
    def of(cls, rows: Rows, top_k: int) -> Self:
        """The format that `rows` have."""
        ids, weights = rows.ids is not None, rows.weights is not None
        return cls(rows.x.dtype, rows.x.shape[1], top_k, ids, weights)

    @property
    def weight_dtype(self) -> torch.dtype:
        """Routing weights are never narrower than fp32."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def bytes(self) -> int:
        """What a row puts on a link."""
        carried = (True, self.ids, self.weights)
        parts = zip(self._parts(), carried, strict=True)
        return sum(width * dtype.itemsize for (dtype, width), there in parts if there)

    def empty(self, rows: int, device: torch.device) -> Rows:
        """Allocate rows on the current stream."""
        picks = (rows, self.top_k)
        return Rows(
            torch.empty((rows, self.hidden), dtype=self.dtype, device=device),
            torch.empty(picks, dtype=torch.int32, device=device) if self.ids else None,
            torch.empty(picks, dtype=self.weight_dtype, device=device) if self.weights else None,
        )

    def buffer_bytes(self, rows: int) -> int:
        """The memory that `view` needs for this many rows. It counts the picks in any case."""
        return rows * self._bytes_per_row() + 2 * _ALIGNMENT

    def view(self, memory: Tensor) -> Rows:
        """Lay as many rows as fit over a tensor of bytes."""
        rows = (memory.numel() - 2 * _ALIGNMENT) // self._bytes_per_row()
        parts, start = [], 0
        for dtype, width in self._parts():
            size = rows * width * dtype.itemsize
            parts.append(memory[start : start + size].view(dtype).view(rows, width))
            start += -(-size // _ALIGNMENT) * _ALIGNMENT
        return Rows(parts[0], parts[1] if self.ids else None, parts[2] if self.weights else None)

    def _parts(self) -> list[tuple[torch.dtype, int]]:
        picks = self.top_k
        return [(self.dtype, self.hidden), (torch.int32, picks), (self.weight_dtype, picks)]

    def _bytes_per_row(self) -> int:
        return sum(width * dtype.itemsize for dtype, width in self._parts())
