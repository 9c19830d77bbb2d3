"""The plans of both hops, from one count of the tokens.

A rank's **relay** on another node is the rank with the same index there, and a **rail** is the
ranks with one index. Every rank counts its rows for each node and for each rank. A relay gets those
counts from its rail, and their sum is what it will send inside its node. So all sizes are known
before a row has moved, and the host waits for the device once.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from overlap.a2a.plan import HEADER, TOKENS, Counts, Plan


@dataclass(frozen=True, slots=True, kw_only=True)
class TwoHopPlan(Plan):
    """The routes are the outer hop's and the chunks the inner hop's."""

    #: From the tokens to their relays, and from the relayed rows to their experts' ranks.
    outer: Plan
    inner: Plan
    #: The picks, with the experts numbered node by node.
    ids: Tensor


def outer_reports(rail: Counts, ranks: int) -> Counts:
    """The reports of an exchange in which each node is one rank.

    `rail` is [nodes, chunks, a report for those nodes + the rows for each rank].
    """
    return rail[:, :, :-ranks]


def relay_report(rail: Counts, node: int, ranks: int) -> Counts:
    """The report that a relay would make of the rows that it is going to get, [chunks, width]."""
    nodes, chunks, _ = rail.shape
    total = rail.sum(0)
    report = np.zeros((chunks, HEADER), dtype=np.int64)
    report[:, TOKENS] = total[:, HEADER + node]
    rows = total[:, -ranks:].reshape(chunks, nodes, -1)[:, node]
    picks = total[:, HEADER + nodes : -ranks].reshape(chunks, nodes, -1)[:, node]
    return np.concatenate([report, rows, picks], axis=1)
