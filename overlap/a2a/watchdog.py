"""Puts a deadline on every wait for another rank."""

import threading
import time

import numpy as np

from overlap.a2a.control import COUNTERS, Control, Flag, behind
from overlap.distributed.group import Group
from overlap.distributed.rendezvous import named


class Watchdog:
    """A thread that fails the job when a rank stays behind this one for `timeout` seconds.

    The clock starts when this rank's own GPU has raised a flag, so the work that is queued before
    an exchange never counts against the others.
    """

    def __init__(self, control: Control, group: Group) -> None:
        self._control, self._members, self._health = control, group.members, group.health
        #: For each counter and rank that is behind: its value, and since when.
        self._stuck: dict[tuple[Flag, int], tuple[int, float]] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="overlap-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread."""
        self._stop.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        period = self._health.period
        while not self._stop.wait(period):
            if self._control.failed():
                # Again and again: kernels that still run write their own rounds over ours.
                self._control.look()
                self._control.force_flags()
                period = 1e-3
            else:
                self._control.compare_tags()
                self._look()

    def _look(self) -> None:
        control, now = self._control, time.monotonic()
        closed = control.flags[Flag.CLOSED].copy()  # first, so that the counters below are final
        before, self._stuck = self._stuck, {}
        for flag in COUNTERS:
            values = control.flags[flag].copy()
            missing = []
            for rank in np.flatnonzero(behind(values, values[control.rank])).tolist():
                value, since = before.get((flag, rank), (None, now))
                since = since if value == values[rank] else now
                self._stuck[flag, rank] = (int(values[rank]), since)
                if closed[rank] or now - since > self._health.timeout:
                    missing.append(rank)
            if missing:
                tag = control.tag_of(flag, int(values[missing[0]]) + 1) or "an exchange"
                who = [self._members[rank] for rank in missing]
                if closed[missing].all():
                    self._health.fail(f"{named(who)} closed its runtime before {tag}")
                else:
                    self._health.blame(tag, who)
                return
