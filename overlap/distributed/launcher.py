"""Starts a job's ranks on this machine, and ends them together.

torchrun would do, except that its stores listen on every interface, and its ranks outlive it when
it is killed.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta

from overlap.distributed import rendezvous

#: How long the ranks have to end by themselves once they are told to.
_GRACE_SECONDS = 30.0
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1

Rank = subprocess.Popen[bytes]


def run(program: Sequence[str], count: int) -> int:
    """Run `program` as `count` ranks, and return the job's exit status."""
    listener = socket.create_server((rendezvous.LOOPBACK, 0))
    shared = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)),
        **os.environ,
        **rendezvous.on_loopback("GLOO_SOCKET_IFNAME"),
        **rendezvous.on_loopback("NCCL_SOCKET_IFNAME"),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": rendezvous.LOOPBACK,
        "MASTER_PORT": str(listener.getsockname()[1]),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # or rank 0 would serve a store of its own
    }
    ranks: list[Rank] = []
    signals: list[int] = []
    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # by nohup
                before = signal.signal(number, lambda got, _: signals.append(got))
                undo.callback(signal.signal, number, before)
        try:
            for rank in map(str, range(count)):
                # In sessions of their own, so that Ctrl-C reaches them once, through us.
                own = shared | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(
                    subprocess.Popen(program, env=own, start_new_session=True, preexec_fn=_tether())
                )
            _store = rendezvous.serve(listener, timedelta(seconds=rendezvous.START_UP_SECONDS))
            while not signals and None in (ends := [r.poll() for r in ranks]) and not any(ends):
                time.sleep(_POLL_SECONDS)
            return 128 + signals[0] if signals else _status(ends)
        finally:
            _end(ranks, signals[0] if signals else signal.SIGTERM)


def _tether() -> Callable[[], None] | None:
    """What a new rank calls to have Linux kill it when this process ends, however that happens."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def tie() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return tie


def _status(ends: Sequence[int | None]) -> int:
    """A rank that has failed has said why, unless a signal ended it."""
    for rank, end in enumerate(ends):
        if end is not None and end < 0:
            print(f"error: rank {rank} was ended by {signal.Signals(-end).name}", file=sys.stderr)
    return max((max(end, 1) for end in ends if end), default=0)


def _end(ranks: Sequence[Rank], first: int) -> None:
    """Signal the ranks that still run, with their children, and kill those that stay."""
    for number in (first, signal.SIGKILL):
        for rank in ranks:
            if rank.poll() is None:
                os.killpg(rank.pid, number)
        deadline = time.monotonic() + _GRACE_SECONDS
        for rank in ranks:
            with suppress(subprocess.TimeoutExpired):
                rank.wait(max(0, deadline - time.monotonic()))
