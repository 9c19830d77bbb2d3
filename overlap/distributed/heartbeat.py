"""Where the ranks leave word of themselves: the job's own key-value store.

It is the one channel that still works when a collective does not. A call to it blocks for as long
as the network is down, so a thread makes every call, and nobody waits long for that thread.
"""

import itertools
import json
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch.distributed as dist

from overlap._torch_private import default_store
from overlap.distributed.rendezvous import START_UP_SECONDS, fresh

#: The longest that anyone waits for the store.
PATIENCE = 2.0
#: Rank 0 may be the store's host. It leaves this word in the place of a failure when it closes.
_OVER = "-"


class Entry(NamedTuple):
    """What a rank last said of itself."""

    #: Rises for as long as the rank lives and can reach the store.
    beat: int
    #: How many exchanges it has begun.
    progress: int
    closed: bool
    host: str


class Heartbeat:
    """Posts this rank's entry every `period`, and passes the job's first failure to `hear`."""

    def __init__(self, timeout: float, period: float, hear: Callable[[str], None]) -> None:
        self._period, self._hear = period, hear
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        # A connection of its own: one serves a single call at a time.
        store = default_store().clone()
        self._store = fresh(store, self._rank, self._size, timeout + START_UP_SECONDS)
        self._beats, self._host, self._closed = itertools.count(), socket.gethostname(), False
        self.progress = 0
        #: Whether rank 0 has closed its runtime, after which the store is left alone.
        self.over = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="overlap-heartbeat", daemon=True)
        self._thread.start()

    def first_failure(self, own: str = "") -> str | None:
        """Post this rank's failure, if it has one, and return the one that came first."""
        return self._ask(lambda: self._beat(own))

    def entries(self) -> list[Entry | None] | None:
        """Each rank's entry, if it has ever posted one. None if the store does not answer."""

        def read() -> list[Entry | None]:
            keys = [str(rank) for rank in range(self._size)]
            known = keys if self._store.check(keys) else [k for k in keys if self._store.check([k])]
            found = dict(zip(known, self._store.multi_get(known), strict=True))
            return [Entry(*json.loads(found[key])) if key in found else None for key in keys]

        return self._ask(read)

    def close(self) -> None:
        """Say so, and end the thread."""

        def leave() -> None:
            self._closed = True
            self._beat(_OVER if self._rank == 0 else "")

        if threading.current_thread() is self._thread:  # the garbage collector runs on any
            self._jobs.put((leave, Future()))
        elif self._thread.is_alive():
            self._jobs.put((leave, Future()))
            self._thread.join(PATIENCE)

    def _ask(self, job: Callable[[], Any]) -> Any:
        if not self._thread.is_alive() or self.over:
            return None
        answer: Future[Any] = Future()
        self._jobs.put((job, answer))
        try:
            return answer.result(PATIENCE)
        except TimeoutError:
            return None

    def _beat(self, own: str = "") -> str | None:
        entry = Entry(next(self._beats), self.progress, self._closed, self._host)
        self._store.set(str(self._rank), json.dumps(entry))
        first = self._store.compare_set("failure", "", own).decode()
        self.over = first == _OVER
        if first and not self.over:
            self._hear(first)
            return first
        return None

    def _run(self) -> None:
        job: Callable[[], Any] = self._beat
        answer: Future[Any] = Future()
        while True:
            try:
                answer.set_result(job())
            except RuntimeError:  # the store has gone with its host
                answer.set_result(None)
                return
            if self._closed or self.over:
                return
            try:
                job, answer = self._jobs.get(timeout=self._period)
            except queue.Empty:
                job, answer = self._beat, Future()
