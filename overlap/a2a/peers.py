"""The ranks that share memory: real ones, or those that a mirror makes up."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.throttle import UNSLOWED, Throttle
from overlap.cuda import Plan, Stream
from overlap.distributed import Group

T = TypeVar("T")


class Peers:
    """The ranks of a group, on one node. All but `each` and `each_row` are for a mirror."""

    #: Counts are stored by distance: rank r's first record is for rank `r * turn`.
    turn = 1
    #: By how many ranks `picks` has moved this one's experts up, if it changes the picks at all.
    shift = 0
    #: That of a `Transfer`.
    fanout = 0
    #: What the weights to this rank's copies, and their gradients, are slowed by.
    lending = collecting = UNSLOWED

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

    def picks(self, ids: Tensor, experts: int) -> tuple[Tensor, Tensor | None]:
        """A call's ids as they are counted and placed, and as they are sent if that differs."""
        return ids, None

    def redirect(self, plan: Plan, stream: Stream, routes: Any) -> None:
        """Add what has to follow the placing of a call's rows."""

    def copies(self, table: Tensor, local: int) -> tuple[Tensor, Tensor | None]:
        """The last call's table of spare experts as this rank acts on it, and its `crossing`."""
        return table, None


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


class UnevenMirror(Mirror):
    """One process as one of `ranks` that all have this one's tokens and picks.

    Each of them would send the played rank the tokens that pick its experts. So those tokens are
    counted and placed as if they picked the same experts of every rank, and come back from each.
    The ids that are sent stay as narrow as the caller's: they name rank 1's experts, and so every
    route to another rank is made to name rank 1. All ranks have the same addresses anyway.

    A call gives `ranks` times the played rank's part of the result.
    """

    turn, shift = 0, 1

    def __init__(
        self,
        group: Group,
        ranks: int,
        device: torch.device,
        link_gb_s: float | None,
        rank: int | str,
    ) -> None:
        super().__init__(group, ranks, device, link_gb_s)
        self.fanout, self._rank, self._ranks = ranks, rank, torch.arange(ranks, device=device)
        #: The last call's rank: on the device, if it is the busiest.
        self.played: Any = rank
        self.lending, self.collecting = Throttle(link_gb_s, device), Throttle(link_gb_s, device)

    def slow_to(self, gb_s: float | None) -> None:
        super().slow_to(gb_s)
        self.lending.set_rate(gb_s)
        self.collecting.set_rate(gb_s)

    def picks(self, ids: Tensor, experts: int) -> tuple[Tensor, Tensor | None]:
        each = experts // len(self.members)
        owners = ids // each
        if self._rank == "busiest":
            self.played = (owners[..., None] == self._ranks).sum((0, 1)).argmax()
        mine, local = owners == self.played, ids % each
        others = ids.masked_fill((ids >= 0) & (ids < experts), -1)  # a bad id stays
        everywhere = local[:, None] + self._ranks[:, None] * each
        counted = torch.where(mine[:, None], everywhere, others[:, None]).flatten(1)
        return counted, torch.where(mine, local + each, -1)

    def redirect(self, plan: Plan, stream: Stream, routes: Any) -> None:
        plan.call(stream, lambda routes: routes[..., 0].clamp_(max=1), routes)

    def copies(self, table: Tensor, local: int) -> tuple[Tensor, Tensor | None]:
        """A rank lends experts or holds copies, never both. Those that it holds are made from its
        own experts, as if it lent them: slot s's to rank s + 1, whose slots are this rank's.
        """
        ranks, slots = table.shape[1:]
        experts = table[0][(self._ranks + self.played) % ranks]
        held = self._ranks[:, None] == self._ranks[1 : slots + 1]
        experts = torch.where(held & (experts[0] >= 0), experts[0] % local, -1).maximum(
            torch.where(experts // local == self.played, experts % local, -1)
        )
        crossing = (experts >= 0).sum(dtype=torch.int32) * self._ranks[:2].int()
        return experts[None], crossing
