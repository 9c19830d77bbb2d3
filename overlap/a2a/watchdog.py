"""Puts a deadline on every wait of a stream for another rank."""

import threading
import time
from itertools import product

import numpy as np

from overlap.a2a.meeting import Meeting
from overlap.a2a.peers import Peers
from overlap.a2a.signals import CHANNELS, Signal, Signals, behind
from overlap.distributed.rendezvous import named


class Watchdog:
    """A thread that fails the job when a rank stays behind this one for `timeout` seconds.

    The clock starts when this rank's own GPU has raised a signal, so the work that is queued before
    an exchange never counts against the others.
    """

    def __init__(self, signals: Signals, meeting: Meeting, peers: Peers) -> None:
        self._signals, self._meeting = signals, meeting
        self._members, self._health = peers.members, peers.group.health
        #: For each channel, signal and rank that is behind: its epoch, and since when.
        self._stuck: dict[tuple[int, Signal, int], tuple[int, float]] = {}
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
            if self._signals.any_failed():
                # Again and again: kernels that still run write their own levels over ours.
                self._signals.look()
                self._signals.force()
                period = 1e-3
            else:
                self._meeting.compare()
                self._look()

    def _look(self) -> None:
        signals, now = self._signals, time.monotonic()
        closed = signals.closed.copy()  # first, so that the epochs below are final
        every = signals.epochs()
        before, self._stuck = self._stuck, {}
        for channel, signal in (
            product(range(CHANNELS), Signal) if (every != every[0]).any() else ()
        ):
            epochs, missing = every[:, channel, signal], []
            for rank in np.flatnonzero(behind(epochs, epochs[signals.rank])).tolist():
                epoch, since = before.get((channel, signal, rank), (None, now))
                since = since if epoch == epochs[rank] else now
                self._stuck[channel, signal, rank] = (int(epochs[rank]), since)
                if closed[rank] or now - since > self._health.timeout:
                    missing.append(rank)
            if missing:
                header = signals.current_pass(channel) or "an exchange"
                who = [self._members[rank] for rank in missing]
                if closed[missing].all():
                    self._health.fail(f"{named(who)} closed its runtime before {header}")
                else:
                    self._health.blame(header, who)
                return
