"""Where the hosts of a node compare their call headers, and tell each other their sizes.

Each pass posts its header in shared host memory. Of two ranks that differ, the later one sees it
before it has queued anything. A call's first pass also waits for the other hosts, which never
means waiting for a GPU.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from overlap.a2a.counters import Counters
from overlap.a2a.header import Header, require_same
from overlap.a2a.memory import fence, shared_arrays
from overlap.a2a.peers import Peers
from overlap.a2a.signals import Signals, pause
from overlap.distributed.rendezvous import named
from overlap.errors import ExchangeError

_KEPT = 1024
_HEADER = len(Header._fields)
_MOST_NUMBERS = 4
_ENTRY = struct.Struct(f"{_HEADER + _MOST_NUMBERS}q")
_UNUSED = (0,) * _MOST_NUMBERS


def compare_posts(
    header: Header, posts: np.ndarray, members: Sequence[int], rank: int, counters: Counters
) -> None:
    """For ranks that meet in a collective. Raises unless all have posted this rank's header.

    A post goes on with the microseconds that its rank's last meeting took. All left that together,
    so the difference between two of the times is how long one rank waited for the other.
    """
    headers, waits = posts[:, :_HEADER], posts[:, _HEADER]
    for other in np.flatnonzero((headers != header).any(1)).tolist():
        require_same(members[rank], header, members[other], headers[other].tolist())
    counters.add_waits(members, (waits[rank] - waits).clip(0) / 1e6)


class Meeting:
    """One rank's view of it. Making it is a collective call."""

    def __init__(self, peers: Peers, signals: Signals, counters: Counters) -> None:
        self._members, self._rank, self._health = (
            peers.members,
            peers.group.rank,
            peers.group.health,
        )
        self._signals, self._counters = signals, counters
        self._memory, arrays = shared_arrays(
            peers.group,
            torch.device("cpu"),
            (np.int64, (_KEPT,)),
            (np.uint8, (_KEPT * _ENTRY.size,)),
        )
        #: [rank][entry]: which post an entry holds, and that post's header and numbers.
        self._posts, self._entries = (peers.each([row.data for row in array]) for array in arrays)
        #: How many headers this rank has posted.
        self.posted = 0
        self._unconfirmed = deque[tuple[int, Header]](maxlen=_KEPT)
        self._lock = threading.Lock()

    def post(self, header: Header, numbers: Sequence[int] = ()) -> None:
        """Say which pass this rank has come to. Does not wait."""
        self.posted += 1
        entry = self.posted % _KEPT
        words = (*header, *numbers, *_UNUSED[len(numbers) :])
        _ENTRY.pack_into(self._entries[self._rank], entry * _ENTRY.size, *words)
        fence()
        self._posts[self._rank][entry] = self.posted
        self._unconfirmed.append((self.posted, header))
        self.compare()

    def gather(self, header: Header, numbers: Sequence[int]) -> list[Sequence[int]]:
        """The same, and wait for every rank's numbers."""
        self.post(header, numbers)
        entry = self.posted % _KEPT
        if self._unconfirmed:
            self.wait(header, lambda: np.array([p[entry] < self.posted for p in self._posts]))
            self.compare()
        self._health.raise_if_failed()
        return [words[_HEADER : _HEADER + len(numbers)] for words in self._read(entry)]

    def _read(self, entry: int) -> list[tuple[int, ...]]:
        return [_ENTRY.unpack_from(entries, entry * _ENTRY.size) for entries in self._entries]

    def wait(self, header: Header, late: Callable[[], np.ndarray]) -> None:
        """Hold the host back while any rank is `late`, and note who that was and for how long."""
        start, seconds = time.monotonic(), np.zeros(len(self._members))
        while (missing := late()).any():
            self._signals.look()
            self._health.raise_if_failed()
            seconds[missing] = waited = time.monotonic() - start
            closed = missing & (self._signals.closed != 0)
            if closed.any() and (closed & late()).any():
                self._health.fail(
                    f"{named(self._ranks(closed))} closed its runtime before {header}"
                )
            elif waited > self._health.timeout:
                self._health.blame(header, self._ranks(missing))
            pause(waited)
        fence()
        self._counters.add_waits(self._members, seconds)

    def _ranks(self, chosen: np.ndarray) -> list[int]:
        return [self._members[rank] for rank in np.flatnonzero(chosen)]

    def compare(self) -> None:
        """Fail if a rank has posted another header than ours for the same pass."""
        with self._lock:
            fence()
            try:
                while self._unconfirmed and self._confirm(*self._unconfirmed[0]):
                    self._unconfirmed.popleft()
                if len(self._unconfirmed) > 1:
                    self._confirm(*self._unconfirmed[-1])
                return
            except ExchangeError as error:
                mismatch = str(error)
        self._health.fail(mismatch)

    def _confirm(self, number: int, header: Header) -> bool:
        entry = number % _KEPT
        posts = [posts[entry] for posts in self._posts]
        fence()
        for rank, words in enumerate(self._read(entry)):
            if (other := words[:_HEADER]) != header and posts[rank] == number:
                require_same(self._members[self._rank], header, self._members[rank], other)
        return min(posts) >= number

    def close(self) -> None:
        """Let go of the shared memory."""
        self._memory.unmap()
        self._memory.free()
