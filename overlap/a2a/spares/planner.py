"""Which experts are copied where, and which picks go to which copy. It is the kernels' reference.

A layer's **logical** ids count its experts. With S spare slots, each of a node's R ranks has L own
experts and then its slots, and the **physical** ids count those. A call's **table** is int32
[3, R, S]. For each slot it has the logical expert, or -1, and the two ends of a share.

A token has a **ticket** from 0 to `TICKETS`, and a pick goes to the copy whose share holds the
ticket, or else stays with the owner. The tickets are a golden-ratio sequence, so any run of tokens
is divided almost exactly as the shares are. Every chunk is then level, with no prefix sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TICKETS = 2**30
#: 2^32 over the golden ratio.
_GOLDEN = 0x9E3779B9


class Sizes(NamedTuple):
    """R, L and S."""

    ranks: int
    local: int
    slots: int


def plan(picks: Sequence[int], sizes: Sizes, least: int) -> NDArray[np.int32]:
    """The table for each logical expert's `picks`. No copy gets fewer than the `least`.

    Again and again, the busiest rank lends its busiest expert to the idlest rank with a free slot,
    with as many picks as bring one of the two to the mean. Ties go to the lowest number. It ends
    when that would not shorten the busiest rank's work by the `least`.
    """
    ranks, local, slots = sizes
    left = np.array(picks, np.int64).reshape(ranks, local)
    loads, used = left.sum(1), np.zeros(ranks, np.int64)
    mean, table = -(-loads.sum() // ranks), np.zeros((3, ranks, slots), np.int32)
    table[0] = -1
    while len(free := np.flatnonzero(used < slots)):
        owner, holder = loads.argmax(), free[loads[free].argmin()]
        own = left[owner].argmax()
        moved = min(left[owner, own], loads[owner] - mean, max(least, mean - loads[holder]))
        if moved < least or loads[holder] >= mean or loads[holder] + moved > loads[owner] - least:
            break
        expert = owner * local + own
        before = picks[expert] - left[owner, own]
        ends = [end * TICKETS // picks[expert] for end in (before, before + moved)]
        table[:, holder, used[holder]] = expert, *ends
        left[owner, own] -= moved
        loads[owner] -= moved
        loads[holder] += moved
        used[holder] += 1
    return table


def is_level(loads: NDArray[np.int64], least: int) -> bool:
    """Whether the ranks' picks alone show that `plan` makes no copy."""
    return bool(loads.max() + -loads.sum() // len(loads) < least)


def assign(ids: Tensor, table: Tensor, sizes: Sizes, first_token: int) -> Tensor:
    """The physical ids. `first_token` counts those of the ranks below. A bad id becomes -1."""
    ranks, local, slots = sizes
    tokens = torch.arange(first_token, first_token + len(ids), device=ids.device)
    tickets = (tokens * _GOLDEN % 2**32 // 4)[:, None]
    physical = ids + ids // local * slots
    for entry, (expert, low, high) in enumerate(table.flatten(1).T.tolist()):
        if expert >= 0:
            goes = (ids == expert) & (low <= tickets) & (tickets < high)
            physical[goes] = entry + (entry // slots + 1) * local
    return torch.where((ids >= 0) & (ids < ranks * local), physical, -1)
