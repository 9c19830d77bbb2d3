"""The ranks that share memory: real ones, or those that a mirror makes up."""

from typing import TypeVar

import numpy as np
import torch

from overlap.a2a.throttle import UNSLOWED, Throttle
from overlap.distributed import Group

T = TypeVar("T")


class Peers:
    """The ranks of a group, on one node."""

    def __init__(self, group: Group) -> None:
        self.group, self.members = group, group.members
        #: What this rank's transfers to the others, and from them, are slowed by.
        self.outward = self.inward = UNSLOWED

    def slow_to(self, gb_s: float | None) -> None:
        """Set the link's rate. Real ranks have the link that they have."""

    def each(self, shared: list[T]) -> list[T]:
        """From what each process has shared, what each rank has."""
        return shared

    def each_row(self, shared: np.ndarray) -> np.ndarray:
        """The same for an array in shared memory, with a row for each process."""
        return shared


class Mirror(Peers):
    """One process as rank 0 of `ranks`, each of which does to its neighbours as rank 0 does to its.

    Counts are stored by distance round the ring of ranks, so such peers have this rank's counts,
    signals and headers. Their buffers are this rank's too: placement then puts the rows for rank j
    just where those from the rank that lies j below would go. So a mirror is nothing but addresses,
    and a transport makes the same launches, waits and reads as among real ranks.
    """

    def __init__(
        self, group: Group, ranks: int, device: torch.device, link_gb_s: float | None
    ) -> None:
        super().__init__(group)
        self.members = list(range(ranks))
        self.outward, self.inward = Throttle(link_gb_s, device), Throttle(link_gb_s, device)

    def slow_to(self, gb_s: float | None) -> None:
        self.outward.set_rate(gb_s)
        self.inward.set_rate(gb_s)

    def each(self, shared: list[T]) -> list[T]:
        return shared * len(self.members)

    def each_row(self, shared: np.ndarray) -> np.ndarray:
        shape, strides = (len(self.members), *shared.shape[1:]), (0, *shared.strides[1:])
        return np.lib.stride_tricks.as_strided(shared, shape, strides)
