"""A job's first failure: finding who caused it, and telling every rank."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from overlap.distributed.heartbeat import PATIENCE, Entry, Heartbeat
from overlap.distributed.rendezvous import named
from overlap.errors import ExchangeError

_EXCHANGES_KEPT = 1024
#: How long a failure may go without being raised before it is logged.
_UNHEARD_SECONDS = 5.0


class Health:
    """Ranks here are the world's.

    A failure is posted before any wait is ended. So a rank that has received another's poisoned
    rows or gradients learns why when it calls `refresh`, as it does before an optimizer step.
    """

    def __init__(self, device: torch.device, timeout: float) -> None:
        self.timeout = timeout
        #: How often the threads that keep deadlines look.
        self.period = min(0.2, max(timeout / 10, 0.002))
        self.failure: str | None = None
        #: Whether a graph has been captured. Its replays make exchanges that the host never sees.
        self.captured = False
        #: One word, which kernels read to see whether there is a failure.
        pinned = device.type == "cuda"
        self.flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned).numpy()
        self._listeners: list[Callable[[str], None]] = []
        self._lock = threading.RLock()
        self._begun: deque[tuple[int, object]] = deque(maxlen=_EXCHANGES_KEPT)

        joined = dist.is_initialized()
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        #: The ranks that make the same exchanges as this one, and the ranks on other nodes.
        self.peers: Sequence[int] = range(self.ranks)
        self.elsewhere: Sequence[int] = ()
        self._reminder = threading.Timer(_UNHEARD_SECONDS, self._remind)
        self._reminder.name, self._reminder.daemon = "overlap-reminder", True
        self._heartbeat = Heartbeat(timeout, self.period, self._adopt) if self.ranks > 1 else None

    def listen(self, listener: Callable[[str], None]) -> None:
        """Have `listener` called with the failure, on whichever thread learns of it."""
        self._listeners.append(listener)

    def forget(self, listener: Callable[[str], None]) -> None:
        """The reverse of `listen`."""
        with self._lock:
            self._listeners.remove(listener)

    def begin(self, exchange: object) -> None:
        """Note that this rank has come to an exchange that all its peers take part in."""
        if self._heartbeat is not None:
            self._heartbeat.progress += 1
            self._begun.append((self._heartbeat.progress, exchange))

    def fail(self, message: str) -> None:
        """Give up for good. Of several ranks' messages, all keep the first."""
        if self.failure is None:
            first = self._heartbeat and self._heartbeat.first_failure(message)
            self._adopt(first or message)

    def refresh(self) -> None:
        """Learn of any failure that has been posted by now."""
        if self.failure is None and self._heartbeat is not None:
            self._heartbeat.first_failure()

    def raise_if_failed(self) -> None:
        """Raise the failure, if one is known. Does not wait."""
        if self.failure is not None:
            self._reminder.cancel()
            raise ExchangeError(self.failure)

    def _adopt(self, message: str) -> None:
        with self._lock:
            if self.failure is None:
                self.failure, self.flag[0] = message, 1
                for listener in self._listeners:
                    listener(message)
                self._reminder.start()

    def _remind(self) -> None:
        """The program may be blocked in a collective of its own, and never call us again."""
        logging.getLogger("overlap").error("rank %d cannot go on: %s", self.rank, self.failure)

    def blame(self, exchange: object, awaited: Sequence[int], cause: str = "") -> None:
        """Fail, since a wait for some ranks has run out or broken with `cause`.

        They may be waiting themselves, so the message names who is silent or furthest behind.
        """
        self.refresh()
        if self.failure is None:
            self.fail(self._explain(exchange, awaited, cause))

    def look_for_leavers(self, exchange: object) -> None:
        """Fail at once if a peer has closed its runtime before the exchange."""
        if (heartbeat := self._heartbeat) is None:
            return
        entries = heartbeat.entries() or []
        number = next((n for n, begun in self._begun.copy() if begun == exchange), 0)
        left = [
            r
            for r in self.peers
            if entries and (e := entries[r]) and e.closed and e.progress < number
        ]
        if left:
            self.blame(exchange, left)

    def _explain(self, exchange: object, awaited: Sequence[int], cause: str) -> str:
        late = f"within the timeout of {self.timeout:g} s"
        heartbeat = self._heartbeat
        if heartbeat is not None and heartbeat.over:
            return f"rank 0 closed its runtime before {exchange}"
        entries, silent = self._roll_call(heartbeat) if heartbeat else ({}, [])
        if heartbeat is None or not entries:
            cut_off = [rank for rank in self.peers if rank in self.elsewhere]
            return (
                f"{self._names(cut_off or awaited, {})} did not come to {exchange} {late}. The "
                "job's store does not answer either: its node, or the network, is down"
            )

        progress = {rank: entries[rank].progress for rank in self.peers if rank in entries}
        progress[self.rank] = heartbeat.progress
        behind = [rank for rank, at in progress.items() if at < heartbeat.progress]
        closed = [rank for rank in behind if entries[rank].closed]
        last = [rank for rank in behind if progress[rank] == min(progress.values())]
        if not (missing := closed or silent or last):
            return (
                f"{exchange} did not end {late}, though every rank came to it: rank {self.rank} "
                f"still waits for {self._names(awaited, entries)}. A GPU, or a link, is stuck"
                + (f" ({cause})" if cause else "")
                + ". Ranks with different numbers of micro-batches can also end so"
            )
        who = self._names(missing, entries)
        if missing[0] in behind:
            exchange = dict(self._begun.copy()).get(progress[missing[0]] + 1, exchange)
        if closed:
            return f"{who} closed its runtime before {exchange}"
        why = ", and does not answer: it has ended, or is cut off" if silent else ""
        return f"{who} did not come to {exchange} {late}{why}"

    def _roll_call(self, heartbeat: Heartbeat) -> tuple[dict[int, Entry], list[int]]:
        """The entries, and the ranks that have not renewed theirs after a fair time."""
        first, deadline = heartbeat.entries(), time.monotonic() + PATIENCE
        while first is not None:
            time.sleep(self.period)
            if (latest := heartbeat.entries()) is None:
                break
            heartbeat.first_failure()
            silent = [
                rank
                for rank, (then, now) in enumerate(zip(first, latest, strict=True))
                if rank != self.rank and now == then and not (now and now.closed)
            ]
            if not silent or time.monotonic() > deadline or self.failure is not None:
                return {rank: entry for rank, entry in enumerate(latest) if entry}, silent
        return {}, []

    def _names(self, ranks: Sequence[int], entries: Mapping[int, Entry]) -> str:
        hosts = {rank: entry.host for rank, entry in entries.items()}
        return named(ranks, hosts if len(set(hosts.values())) > 1 else None)

    def close(self) -> None:
        """Tell the others. Needs none of them to take part."""
        self._reminder.cancel()
        if self._heartbeat is not None:
            self._heartbeat.close()
