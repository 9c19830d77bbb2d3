"""Where the ranks leave word of themselves: the job's own key-value store.

It is the one channel that still works when a collective does not. A call to it blocks for as long
as the network is down, so a thread makes every call, and nobody waits long for that thread.

The store is one server for the whole job. What every rank does often must therefore cost it the
same however many ranks there are: each posts its own entry, and watches only the next rank's.
"""

import itertools
import json
import multiprocessing.util
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from overlap._torch_private import default_store
from overlap.distributed.rendezvous import START_UP_SECONDS, fresh
from overlap.distributed.topology import Seat

#: The longest that anyone waits for the store, or for a live rank to renew its entry.
PATIENCE = 2.0
#: Rank 0 may be the store's host. It leaves this word in the place of a failure when it closes.
_OVER = "-"
_POLL_SECONDS = 0.005


class Entry(NamedTuple):
    """What a rank last said of itself."""

    #: Rises for as long as the rank lives and can reach the store.
    beat: int
    #: How many exchanges it has begun.
    progress: int
    closed: bool
    host: str
    #: As in its `Seat`.
    machine: str
    pid: int
    #: How many steps it has begun, and how many exchanges in the last of them.
    steps: int
    in_step: int

    def has_ended(self, machine: str) -> bool:
        """Whether a process on that machine can see that this rank's is gone."""
        if machine != self.machine or not Path("/proc/self").exists():
            return False
        try:
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
        except (FileNotFoundError, ProcessLookupError):
            return True


class Heartbeat:
    """Posts this rank's entry every `period`. The callbacks run on its thread.

    Args:
        hear: Gets the job's first failure.
        suspect: Gets a rank that has stopped renewing its entry.
        lose: Is called if the store goes away before the job is over.
    """

    def __init__(
        self,
        timeout: float,
        period: float,
        hear: Callable[[str], None],
        suspect: Callable[[int], None],
        lose: Callable[[], None],
    ) -> None:
        self._period, self._hear, self._suspect, self._lose = period, hear, suspect, lose
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        # On rank 0 this may keep the server alive. The clone is a connection of our own, since one
        # serves a single call at a time.
        self._server = default_store()
        self._store: Any = fresh(
            self._server.clone(), self._rank, self._size, timeout + START_UP_SECONDS
        )
        self._beats, self._closed = itertools.count(), False
        self._seat = Seat.here(torch.device("cpu"))
        #: The ranks whose processes are known to have ended.
        self.ended: set[int] = set()
        self.progress = 0
        #: How many steps this rank has begun, and its `progress` before the last.
        self.step = (0, 0)
        #: Whether rank 0 has closed its runtime, after which the store is left alone.
        self.over = False
        #: Whether the store has gone without that.
        self.lost = False
        self._informed = False
        self._watched = (self._rank + 1) % self._size
        self._seen: Entry | None = None
        self._seen_at = time.monotonic()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="overlap-heartbeat", daemon=True)
        self._thread.start()
        # A forked child of multiprocessing skips `atexit`, and would be taken for a crashed rank.
        self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def first_failure(self, own: str = "") -> str | None:
        """Post this rank's failure, if it has one, and return the one that came first."""
        return self._ask(lambda: self._beat(own))

    def entries(self, ranks: Sequence[int]) -> dict[int, Entry] | None:
        """Those that these ranks have posted. Like all below, None if the store does not answer."""
        return self._ask(lambda: self._read(ranks))

    def leavers(self) -> dict[int, int] | None:
        """The `progress` of each rank that has closed its runtime."""
        words = self.claim("left", "")
        return None if words is None else dict(map(json.loads, words.splitlines()))

    def claim(self, key: str, value: str) -> str | None:
        """Give the key a value unless it has one, and return the one that it then has."""
        return self._ask(lambda: self._store.compare_set(key, "", value).decode())

    def count(self, key: str, more: int) -> int | None:
        """Add to a counter, and return its value."""
        return self._ask(lambda: self._store.add(key, more))

    def close(self) -> None:
        """Say so, and end the thread."""
        self._at_exit.cancel()
        self._jobs.put((self._leave, Future()))
        # The garbage collector runs on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(2 * PATIENCE)

    def _leave(self) -> None:
        self._closed = True
        self._store.append("left", json.dumps([self._rank, self.progress]) + "\n")
        self._beat(_OVER if self._rank == 0 else "")
        # A rank that loses the store before it has read the last word takes rank 0 for dead.
        deadline = time.monotonic() + PATIENCE
        while self._rank == 0 and time.monotonic() < deadline:
            if self._store.add("informed", 0) == self._size:
                return
            time.sleep(_POLL_SECONDS)

    def _ask(self, job: Callable[[], Any]) -> Any:
        gone = self.over or self.lost or not self._thread.is_alive()
        if gone or threading.current_thread() is self._thread:
            return None
        answer: Future[Any] = Future()
        self._jobs.put((job, answer))
        try:
            return answer.result(PATIENCE)
        except TimeoutError:
            return None

    def _read(self, ranks: Sequence[int]) -> dict[int, Entry]:
        keys = [str(rank) for rank in ranks]
        known = keys if self._store.check(keys) else [k for k in keys if self._store.check([k])]
        values = self._store.multi_get(known) if known else []
        return {int(k): Entry(*json.loads(value)) for k, value in zip(known, values, strict=True)}

    def _beat(self, own: str = "") -> str | None:
        (steps, before), progress = self.step, self.progress
        where = (self._seat.host, self._seat.machine, os.getpid())
        entry = Entry(next(self._beats), progress, self._closed, *where, steps, progress - before)
        self._store.set(str(self._rank), json.dumps(entry))
        first = self._store.compare_set("failure", "", own).decode()
        self.over = first == _OVER
        failure = first if first and not self.over else None
        if failure:
            self._hear(failure)
        if (first or self._closed) and not self._informed:
            self._informed = True
            self._store.add("informed", 1)
        return failure

    def _watch(self) -> None:
        """Look whether the next rank that has not closed still renews its entry."""
        if self._informed or time.monotonic() < self._seen_at + PATIENCE:
            return
        while (entry := self._read([self._watched]).get(self._watched)) and entry.closed:
            self._watched, self._seen = (self._watched + 1) % self._size, None
        if entry == self._seen and self._watched != self._rank:
            if entry and entry.has_ended(self._seat.machine):  # its forks may hold its sockets open
                self.ended.add(self._watched)
            self._suspect(self._watched)
        self._seen, self._seen_at = entry, time.monotonic()

    def _run(self) -> None:
        answer: Future[Any] = Future()
        due = 0.0
        try:
            while not (self._closed or self.over):
                if time.monotonic() >= due:  # however many jobs come in between
                    self._beat()
                    self._watch()
                    due = time.monotonic() + self._period
                    continue
                with suppress(queue.Empty):
                    job, answer = self._jobs.get(timeout=max(0, due - time.monotonic()))
                    answer.set_result(job())
        except RuntimeError:  # the store has gone with its host
            self.lost = not (self._closed or self.over)
            if not answer.done():
                answer.set_result(None)
            if self.lost:
                self._lose()
        finally:
            self._server = None
