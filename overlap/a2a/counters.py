"""What a rank has moved, and whom it has waited for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Traffic(NamedTuple):
    """The rows that a dispatch sends to other ranks, and those that it brings from them."""

    sent: int
    received: int
    #: How many of each cross the network.
    sent_far: int = 0
    received_far: int = 0


class Counters:
    """Totals since the runtime was made. A rank's own rows are never counted.

    The links are `node`, to the ranks on this one's node, and `network`, to the others.
    """

    def __init__(self, ranks: int, elsewhere: Sequence[int]) -> None:
        self._far = np.isin(np.arange(ranks), elsewhere)
        self._sent = self._received = self._sent_far = self._received_far = 0
        self._waited = np.zeros(ranks)
        #: The picks that this rank's experts and copies have computed, in forward passes.
        self.picks_computed = 0

    @property
    def bytes_sent(self) -> dict[str, int]:
        """By link: the rows that have left this rank, with their picks."""
        return {"node": self._sent - self._sent_far, "network": self._sent_far}

    @property
    def bytes_received(self) -> dict[str, int]:
        """By link: the rows that have come to it."""
        return {"node": self._received - self._received_far, "network": self._received_far}

    @property
    def seconds_waited(self) -> dict[int, float]:
        """By rank: how much later than this one it came to the layer calls."""
        return {rank: float(self._waited[rank]) for rank in self._waited.nonzero()[0].tolist()}

    def traffic(self, ranks: Sequence[int], sent: np.ndarray, received: np.ndarray) -> Traffic:
        """From the rows that go to each of these ranks, and come from each."""
        far = self._far[ranks]
        return Traffic(*(int(rows.sum()) for rows in (sent, received, sent[far], received[far])))

    def add_pass(self, traffic: Traffic, out: int, back: int) -> None:
        """Count a pass whose rows have `out` bytes in the dispatch, and `back` in the combine."""
        sent, received, sent_far, received_far = traffic
        self._sent += sent * out + received * back
        self._received += received * out + sent * back
        self._sent_far += sent_far * out + received_far * back
        self._received_far += received_far * out + sent_far * back

    def add_waits(self, ranks: Sequence[int], seconds: NDArray[np.float64]) -> None:
        """Count a call's wait."""
        self._waited[ranks] += seconds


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
