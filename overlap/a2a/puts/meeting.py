"""Where the hosts of a rail compare their call headers, and tell each other their sizes."""

import time
from collections.abc import Sequence

import torch

from overlap.a2a.counters import Counters
from overlap.a2a.header import Header
from overlap.a2a.meeting import compare_posts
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
        """Returns each rank's `tokens`."""
        if self._hosts is None:
            return [tokens] * len(self._members)
        start, mine = time.monotonic(), [*header, self._waited_microseconds, tokens]
        with self._hosts.communicating(header, Stream(_CPU)), torch.inference_mode(False):
            posts = self._hosts.gather(torch.tensor(mine, device=_CPU)).numpy()
        self._waited_microseconds = int((time.monotonic() - start) * 1e6)
        compare_posts(header, posts, self._members, self._node, self._counters)
        return posts[:, -1].tolist()
