"""Rows with their picks: what an exchange moves."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor


@dataclass(slots=True)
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


class Format(NamedTuple):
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
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def x_bytes(self) -> int:
        """A row without its picks."""
        return self.hidden * self.dtype.itemsize

    @property
    def bytes(self) -> int:
        """What a row puts on a link."""
        return self.x_bytes + self.top_k * (
            4 * self.ids + self.weight_dtype.itemsize * self.weights
        )

    def empty(self, rows: int, device: torch.device) -> Rows:
        """Allocate rows on the current stream."""
        picks = (rows, self.top_k)
        return Rows(
            torch.empty((rows, self.hidden), dtype=self.dtype, device=device),
            torch.empty(picks, dtype=torch.int32, device=device) if self.ids else None,
            torch.empty(picks, dtype=self.weight_dtype, device=device) if self.weights else None,
        )


def as_rows(memory: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """As many rows as fit in a tensor of bytes."""
    size = width * dtype.itemsize
    return memory[: len(memory) // size * size].view(dtype).view(-1, width)


class Blocks(NamedTuple):
    """A place in memory for each rank."""

    addresses: list[int]
    #: Tensors in which those lie, for the reference. Kernels need none.
    owners: list[Tensor]

    def rows(self, rank: int, dtype: torch.dtype, width: int) -> Tensor:
        """What starts at one rank's address."""
        owner = self.owners[rank]
        memory = owner.view(-1).view(torch.uint8)
        return as_rows(memory[self.addresses[rank] - owner.data_ptr() :], dtype, width)


class Buffers(NamedTuple):
    """Where each rank's row 0 is."""

    x: Blocks
    ids: Blocks | None = None
    weights: Blocks | None = None

    @classmethod
    def of(cls, rows: list[Rows]) -> Self:
        """From rows that this rank can address, one set for each rank."""

        def blocks(name: str) -> Blocks | None:
            parts = [getattr(one, name) for one in rows]
            return None if parts[0] is None else Blocks([p.data_ptr() for p in parts], parts)

        x = blocks("x")
        assert x is not None
        return cls(x, blocks("ids"), blocks("weights"))

    def rows(self, rank: int, row: Format) -> Rows:
        """One rank's, as tensors."""
        ids, weights = (self.ids if row.ids else None), (self.weights if row.weights else None)
        return Rows(
            self.x.rows(rank, row.dtype, row.hidden),
            None if ids is None else ids.rows(rank, torch.int32, row.top_k),
            None if weights is None else weights.rows(rank, row.weight_dtype, row.top_k),
        )
