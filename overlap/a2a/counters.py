"""What a rank has moved, and whom it has waited for."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from overlap.a2a.plan import Counts


class Counters:
    """Totals since the runtime was made. A rank's own rows are never counted.

    The links are `node`, to the ranks on this one's node, and `network`, to the others.
    """

    def __init__(self, ranks: int, elsewhere: Sequence[int]) -> None:
        self._far = np.isin(np.arange(ranks), elsewhere)
        self._sent, self._received = np.zeros((2, ranks), dtype=np.int64)
        self._waited = np.zeros(ranks)

    @property
    def bytes_sent(self) -> dict[str, int]:
        """By link: the rows that have left this rank, with their picks."""
        return self._by_link(self._sent)

    @property
    def bytes_received(self) -> dict[str, int]:
        """By link: the rows that have come to it."""
        return self._by_link(self._received)

    @property
    def seconds_waited(self) -> dict[int, float]:
        """By rank: how much later than this one it came to the layer calls."""
        return {rank: float(self._waited[rank]) for rank in self._waited.nonzero()[0].tolist()}

    def add_bytes(self, ranks: Sequence[int], sent: Counts, received: Counts) -> None:
        """Count a pass."""
        self._sent[ranks] += sent
        self._received[ranks] += received

    def add_waits(self, ranks: Sequence[int], seconds: NDArray[np.float64]) -> None:
        """Count a call's wait."""
        self._waited[ranks] += seconds

    def _by_link(self, totals: Counts) -> dict[str, int]:
        return {"node": int(totals[~self._far].sum()), "network": int(totals[self._far].sum())}


def slowest(waits: Sequence[Mapping[int, float]]) -> tuple[int, float]:
    """From every rank's `seconds_waited`: who held the others up most, and for how long each.

    A rank that only passes a delay on has waited as long itself, which counts for it.
    """
    caused: list[list[float]] = [[] for _ in waits]
    for waited in waits:
        for rank, seconds in waited.items():
            caused[rank].append(seconds)
    net = [
        max(delays, default=0) - max(own.values(), default=0)
        for delays, own in zip(caused, waits, strict=True)
    ]
    return int(np.argmax(net)), max(0.0, *net)
