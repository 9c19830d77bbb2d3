"""Where the hosts of a rail compare their call headers, and tell each other their sizes."""

import time
from collections.abc import Sequence

import torch

from overlap.a2a.counters import Counters
from overlap.a2a.header import Header, require_same
from overlap.a2a.network import Network
from overlap.cuda import Stream

_CPU = torch.device("cpu")


class RailMeeting:
    """Over gloo, before a pass is queued. It waits for no GPU. A mirror has no other `hosts`."""

    def __init__(
        self, hosts: Network | None, members: Sequence[int], node: int, counters: Counters
    ) -> None:
        self._hosts, self._members, self._node, self._counters = hosts, members, node, counters
        self._waited_microseconds = 0

    def meet(self, header: Header, tokens: int = 0) -> Sequence[int]:
        """Returns each rank's `tokens`.

        The ranks also tell how long the last meeting took. All left that together, so the
        difference between two of the times is how long one rank waited for the other.
        """
        members, me = self._members, self._node
        if self._hosts is None:
            return [tokens] * len(members)
        start, mine = time.monotonic(), [*header, tokens, self._waited_microseconds]
        with self._hosts.communicating(header, Stream(_CPU)), torch.inference_mode(False):
            everyone = self._hosts.gather(torch.tensor(mine, device=_CPU)).numpy()
        self._waited_microseconds, waits = int((time.monotonic() - start) * 1e6), everyone[:, -1]
        self._counters.add_waits(members, (waits[me] - waits).clip(0) / 1e6)
        for rank, other in zip(members, everyone[:, :-2].tolist(), strict=True):
            require_same(members[me], header, rank, other)
        return everyone[:, -2].tolist()
