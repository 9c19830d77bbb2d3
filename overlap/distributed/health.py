"""A job's first failure: finding who caused it, and telling every rank."""

import logging
import socket
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from overlap.distributed.heartbeat import PATIENCE, Entry, Heartbeat
from overlap.distributed.rendezvous import named
from overlap.errors import ExchangeError

_EXCHANGES_KEPT = 1024
#: How long a failure may go without being raised before it is logged.
_UNHEARD_SECONDS = 5.0
#: How long a rank that has raised in a step waits to see whether all the others do so too.
_SHARED_ERROR_SECONDS = 20.0
_SILENT = ", and does not answer: it has ended, or is cut off"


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
        self._rolls, self._meetings = 0, Counter[str]()
        self._lock = threading.RLock()
        self._begun: deque[tuple[int, object]] = deque(maxlen=_EXCHANGES_KEPT)

        joined = dist.is_initialized()
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        #: The ranks that make the same exchanges as this one, and the ranks on other nodes.
        self.peers: Sequence[int] = range(self.ranks)
        self.elsewhere: Sequence[int] = ()
        #: Whether the connection to a rank has broken. The group of all ranks provides it.
        self.disconnected: Callable[[int], bool] = lambda _: False
        self._reminder = threading.Timer(_UNHEARD_SECONDS, self._remind)
        self._reminder.name, self._reminder.daemon = "overlap-reminder", True
        self._heartbeat: Heartbeat | None = None
        if self.ranks > 1:
            self._heartbeat = Heartbeat(
                timeout, self.period, self._adopt, self._suspect, self._lose_store
            )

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

    def begin_step(self) -> None:
        """Note that this rank has come to a series of exchanges, which it may leave early."""
        if (heartbeat := self._heartbeat) is not None:
            heartbeat.step = (heartbeat.step[0] + 1, heartbeat.progress)

    def all_raised(self, error: str, ranks: Sequence[int]) -> bool:
        """Whether these ranks all leave the step with this error, after as many exchanges.

        They are then still in step. Ranks that raise nothing take no part, and lose no time.
        """
        if (heartbeat := self._heartbeat) is None:
            return True
        steps, in_step = heartbeat.step[0], heartbeat.progress - heartbeat.step[1]
        key, mine = f"raised/{ranks[0]}/{steps}", f"{error} {in_step}"
        if self.failure is not None or heartbeat.claim(key, mine) != mine:
            return False
        following = ranks[(ranks.index(self.rank) + 1) % len(ranks)]
        deadline = time.monotonic() + min(self.timeout, _SHARED_ERROR_SECONDS)
        count, has_passed = heartbeat.count(f"{key}/count", 1), False
        while count != len(ranks):
            if count is None or has_passed or self.failure or time.monotonic() > deadline:
                return False
            time.sleep(self.period / 2)
            entry = (heartbeat.entries([following]) or {}).get(following)
            has_passed = entry is not None and (
                entry.closed or (entry.steps, entry.in_step) > (steps, in_step)
            )
            count = heartbeat.count(f"{key}/count", 0)  # after the entry: it may have counted first
        return True

    def all_come(self, seconds: float) -> bool:
        """Whether every rank calls this within some seconds. Those that do get the same answer.

        Unlike a collective, it does no harm if some never call it.
        """
        if (heartbeat := self._heartbeat) is None:
            return True
        while heartbeat.claim(key := f"roll/{self._rolls}", ""):  # held without this rank
            self._rolls += 1
        return self._count_heads(heartbeat, key, self.ranks, seconds)

    def meet(self, place: str, ranks: int) -> None:
        """Wait until so many ranks have come to the place. All go on, or all raise a failure."""
        if (heartbeat := self._heartbeat) is None:
            return
        self._meetings[place] += 1
        key = f"meeting/{place}/{self._meetings[place]}"
        if not self._count_heads(heartbeat, key, ranks, self.timeout):
            self.fail(f"not all ranks came to {place} within the timeout of {self.timeout:g} s")
            self.raise_if_failed()

    def _count_heads(self, heartbeat: Heartbeat, key: str, ranks: int, seconds: float) -> bool:
        """The first rank to stop waiting decides for all."""
        count, start = heartbeat.count(f"{key}/count", 1), time.monotonic()
        while count not in (None, ranks) and self.failure is None:
            if (waited := time.monotonic() - start) > seconds:
                break
            time.sleep(min(waited, self.period) / 4)
            count = heartbeat.count(f"{key}/count", 0)
        return heartbeat.claim(key, str(count == ranks)) == "True"

    def fail(self, message: str) -> None:
        """Give up for good. Of several ranks' messages, all keep the first.

        A dead rank makes others raise and leave, so if there is one, it is named instead.
        """
        self.refresh()
        if self.failure is None:
            self._post(self._name_dead() or message)

    def _post(self, message: str) -> None:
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
        leavers = heartbeat.leavers() or {}
        number = next((n for n, begun in self._begun.copy() if begun == exchange), 0)
        left = [rank for rank, at in leavers.items() if at < number and rank in self.peers]
        if left:
            self.blame(exchange, left)

    def _is_cut_off(self, rank: int) -> bool:
        ended = self._heartbeat is not None and rank in self._heartbeat.ended
        return ended or self.disconnected(rank)

    def _suspect(self, rank: int) -> None:
        """Silence alone proves nothing: the rank may be stopped, or hold Python's lock."""
        if self._is_cut_off(rank):
            threading.Thread(target=self._fail_if_dead, name="overlap-inquiry", daemon=True).start()

    def _fail_if_dead(self) -> None:
        if self.failure is None and (message := self._name_dead()):
            self._post(message)

    def _lose_store(self) -> None:
        time.sleep(self.period)  # if it went with rank 0, gloo sees that meanwhile
        self.fail("the job's store has gone: the launcher has ended, or its node is down")

    def _name_dead(self) -> str | None:
        """Blame the ranks that are disconnected and silent, though they have not closed."""
        if (heartbeat := self._heartbeat) is None or heartbeat.over:
            return None
        cut = [r for r in range(self.ranks) if r != self.rank and self._is_cut_off(r)]
        leavers = (heartbeat.leavers() or {}) if cut else {}
        entries, dead = self._roll_call(heartbeat, [rank for rank in cut if rank not in leavers])
        if heartbeat.lost and 0 in cut:
            dead = [0]
        if not dead:
            return None
        exchange = self._begun[-1][1] if self._begun else "the start-up"
        is_behind = dead[0] in entries and entries[dead[0]].progress < heartbeat.progress
        return (
            f"{self._names(dead, entries)} did not come to {exchange}"
            f"{'' if is_behind else ' or the exchange after it'}, which has a timeout of "
            f"{self.timeout:g} s{_SILENT}"
        )

    def _explain(self, exchange: object, awaited: Sequence[int], cause: str) -> str:
        late = f"within the timeout of {self.timeout:g} s"
        heartbeat = self._heartbeat
        if heartbeat is not None and heartbeat.over:
            return f"rank 0 closed its runtime before {exchange}"
        if heartbeat is not None and not self._may_inquire(heartbeat):
            return f"{self._names(awaited, {})} did not come to {exchange} {late}"
        entries, silent = self._roll_call(heartbeat, range(self.ranks)) if heartbeat else ({}, [])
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
        return f"{who} did not come to {exchange} {late}{_SILENT if silent else ''}"

    def _may_inquire(self, heartbeat: Heartbeat) -> bool:
        """Only the first rank to ask reads every entry. The others wait here for what it finds."""
        if heartbeat.claim("inquirer", str(self.rank)) in (None, str(self.rank)):
            return True
        deadline = time.monotonic() + 4 * PATIENCE
        while self.failure is None and time.monotonic() < deadline:
            time.sleep(self.period / 4)
        return False

    def _roll_call(
        self, heartbeat: Heartbeat, ranks: Sequence[int]
    ) -> tuple[dict[int, Entry], list[int]]:
        """These ranks' entries, and those of them that have not renewed theirs in a fair time."""
        first, deadline = heartbeat.entries(ranks) if ranks else None, time.monotonic() + PATIENCE
        while first is not None:
            time.sleep(self.period)
            if (latest := heartbeat.entries(ranks)) is None:
                break
            heartbeat.first_failure()
            silent = [
                rank
                for rank in ranks
                if rank != self.rank
                and (now := latest.get(rank)) == first.get(rank)
                and not (now and now.closed)
            ]
            if not silent or time.monotonic() > deadline or self.failure is not None:
                return latest, silent
        return {}, []

    def _names(self, ranks: Sequence[int], entries: Mapping[int, Entry]) -> str:
        hosts = {rank: entry.host for rank, entry in entries.items()}
        return named(ranks, hosts if set(hosts.values()) - {socket.gethostname()} else None)

    def close(self) -> None:
        """Tell the others. Needs none of them to take part."""
        if self.rank == 0:  # after its last word, no failure can be posted
            if self._heartbeat is not None and self.failure is None and sys.exc_info()[0]:
                time.sleep(self.period)  # the cause may be a rank whose sockets are still closing
            self._fail_if_dead()
        self._reminder.cancel()
        if self._heartbeat is not None:
            self._heartbeat.close()
        self.disconnected = lambda _: False
