"""How evenly a step's picks fall on the ranks, and what spare experts make of that."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from overlap.a2a.header import DISPATCH, layer_name
from overlap.a2a.spares import planner
from overlap.config import MAX_EXPERTS, MAX_FANOUT
from overlap.runtime.engine import Engine
from overlap.schedulers import Routed

#: A rank is hot from this many times the mean load on.
_HOT = 1.25
#: The slots that may be suggested, what they must gain, and how near the best is near enough.
_SUGGESTED, _WORTHWHILE, _NEAR = (1, 2, 4, 8), 0.1, 0.03


class Loads(NamedTuple):
    """The picks that one rank's tokens have for each expert, by layer."""

    #: Its expert group: in the world, or in a mirror those that it plays.
    ranks: tuple[int, ...]
    picks: dict[int, list[int]]
    #: How many calls of each layer they are the sum of, if not one.
    calls: dict[int, int] | None = None

    @classmethod
    def of(cls, engine: Engine, calls: Sequence[Routed]) -> Self:
        """A mirror's stand for all its ranks'."""
        picks, times = dict[int, Tensor](), engine.config.mirror or 1
        for call in calls:
            counts = _counts(call.ids, call.experts) * times
            if len(counts) != len(picks.get(call.layer, counts)):  # calls that belong to no layer
                counts, picks[call.layer] = (
                    one.view(engine.transport.ranks, -1).sum(1)
                    for one in (counts, picks[call.layer])
                )
            picks[call.layer] = picks.get(call.layer, 0) + counts
        by_layer = {layer: counts.tolist() for layer, counts in picks.items()}
        return cls(tuple(engine.transport.members), by_layer, Counter(c.layer for c in calls))


def _counts(ids: Tensor, experts: int) -> Tensor:
    return ids[(ids >= 0) & (ids < experts)].bincount(minlength=experts)


class Slots(NamedTuple):
    """A runtime's `spare_experts`. Its plans can be worked out on the host."""

    spare: int = 0
    #: The ranks among which copies could be made.
    ranks: int = 1
    least_picks: int = 1
    #: The largest `spare_experts` that the runtime would accept.
    most: int = MAX_EXPERTS

    @classmethod
    def of(cls, engine: Engine) -> Self:
        """A mirror stands for ranks that can reach each other's memory."""
        hop, config = engine.transport.last_hop, engine.config
        direct = engine.device.type != "cuda" or hop.name == "peer" or config.mirror
        in_nodes = hop is not engine.transport or not engine.topology.spans_nodes
        ranks = hop.ranks if direct and in_nodes and hop.ranks <= MAX_FANOUT else 1
        most = MAX_EXPERTS if config.mirror_rank is None else ranks - 1
        return cls(config.spare_experts, ranks, engine.automatic.least_picks_of_a_copy(), most)

    def plans(self, picks: NDArray[np.int64], ranks: int) -> tuple[planner.Sizes, list[Tensor]]:
        """The table of each node, from each expert's `picks`."""
        local = len(picks) // ranks
        sizes = planner.Sizes(self.ranks, local, min(self.spare, (self.ranks - 1) * local))
        nodes = picks.reshape(ranks // self.ranks, -1).tolist()
        return sizes, [torch.from_numpy(planner.plan(n, sizes, self.least_picks)) for n in nodes]

    def loads(self, picks: NDArray[np.int64], ranks: int) -> NDArray[np.float64]:
        """Each rank's, from each expert's `picks`."""
        loads = picks.reshape(ranks, -1).sum(1).astype(float)
        sizes, tables = self.plans(picks, ranks)
        for first, table in zip(range(0, ranks, self.ranks), tables, strict=True):
            for entry, (expert, low, high) in enumerate(table.flatten(1).T.tolist()):
                moved = picks[first * sizes.local + expert] * (high - low) / planner.TICKETS
                loads[first + expert // sizes.local] -= moved
                loads[first + entry // sizes.slots] += moved
        return loads


def levelled(engine: Engine, ids: Tensor, experts: int) -> tuple[Tensor, int]:
    """The physical ids of a call, and how many they count. All ranks bring as many tokens."""
    slots, ranks, config = Slots.of(engine), engine.transport.ranks, engine.config
    if not slots.spare or slots.ranks == 1:
        return ids, experts
    if config.mirror and config.mirror_rank is None:
        return ids, experts  # its peers' picks are turned round the ring, and so are level
    picks = np.sum(engine.group.gather(_counts(ids, experts).tolist(), "add up the picks"), 0)
    sizes, tables = slots.plans(picks * (config.mirror or 1), ranks)
    physical, each = torch.full_like(ids, -1), sizes.ranks * (sizes.local + sizes.slots)
    for node, table in enumerate(tables):
        first = node * sizes.ranks * sizes.local
        inside = planner.assign(ids - first, table, sizes, engine.ep_rank * len(ids))
        physical = torch.where(inside < 0, physical, inside + node * each)
    return physical, len(tables) * each


class Balance(NamedTuple):
    """Loads are picks over the ranks' mean. The first two are the layers' mean of the largest."""

    imbalance: float = 1.0
    without_copies: float = 1.0
    #: In the least even layer: its number, and the load by rank.
    layer: int = 0
    by_rank: dict[int, float] | None = None
    #: A `spare_experts` that would help, and the imbalance with it.
    better: tuple[int, float] | None = None

    @property
    def hot_rank(self) -> int | None:
        """One that has far more than the mean in some layer."""
        by_rank = self.by_rank or {}
        return max(
            (r for r in by_rank if by_rank[r] >= _HOT), key=by_rank.__getitem__, default=None
        )

    def __str__(self) -> str:
        if self.by_rank is None:
            return "there are no ranks to compare."
        text = f"the busiest rank has {self.imbalance:.2f} times the mean picks"
        copies = self.without_copies > self.imbalance
        text += f", against {self.without_copies:.2f} without the spare experts." if copies else "."
        if (rank := self.hot_rank) is not None:
            where = layer_name(self.layer)
            text += f" Rank {rank} is hot, with {self.by_rank[rank]:.2f} times in {where}."
        if self.better:
            text += " spare_experts={} would bring the busiest to {:.2f}.".format(*self.better)
        return text


def balance(loads: Sequence[Loads], slots: Slots) -> Balance:
    """From every rank's. A layer's calls are taken to route alike."""
    totals: dict[tuple[tuple[int, ...], int, int], NDArray[np.int64]] = {}
    for ranks, picks, calls in loads:
        for layer, counts in picks.items():
            if len(ranks) > 1 and any(counts):
                at = (ranks, layer, calls[layer] if calls else 1)
                totals[at] = totals.get(at, 0) + np.array(counts)
    if not totals:
        return Balance()

    def with_slots(count: int) -> list[NDArray[np.float64]]:
        found = [
            Slots(count * (layer != DISPATCH), slots.ranks, slots.least_picks * calls).loads(
                picks, len(ranks)
            )
            for (ranks, layer, calls), picks in totals.items()
        ]
        return [one / one.mean() for one in found]

    def imbalance(count: int) -> float:
        return statistics.fmean(one.max() for one in with_slots(count))

    now, usual = with_slots(slots.spare), imbalance(slots.spare)
    (ranks, layer, _), worst = max(zip(totals, now, strict=True), key=lambda pair: pair[1].max())
    more = {count: imbalance(count) for count in _SUGGESTED if slots.spare < count <= slots.most}
    enough = min([usual - _WORTHWHILE, *(ratio + _NEAR for ratio in more.values())])
    better = next((pair for pair in more.items() if pair[1] <= enough), None)
    return Balance(
        usual, imbalance(0), layer, dict(zip(ranks, worst.tolist(), strict=True)), better
    )


def balance_on(engine: Engine, calls: Sequence[Routed]) -> Balance:
    """Of a traced step. All ranks call it."""
    mine = Loads.of(engine, [call for call in calls if call.owner is engine])
    return balance(engine.group.gather(mine, "compare loads"), Slots.of(engine))
