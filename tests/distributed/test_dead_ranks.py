"""Ranks that die, ranks that only seem to, and what looking for them costs the store."""

import contextlib
import ctypes
import os
import signal
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.errors import ExchangeError
from tests.distributed.jobs import run_job
from tests.ranks import new_runtime

#: No test here could wait for it.
LONG = 10**4


def warm_layer(runtime):
    layer = overlap.MoE(8, 8, 4, 2, runtime)
    layer(torch.ones(3, 8))
    dist.barrier()
    return layer


def one_is_killed(transport, victim):
    runtime = new_runtime(device="cpu", transport=transport, timeout=LONG)
    layer = warm_layer(runtime)
    if runtime.rank == victim:
        time.sleep(0.5)  # until the others have left the barrier
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ExchangeError) as error:
        layer(torch.ones(3, 8))
    runtime.close()
    return str(error.value)


@pytest.mark.parametrize(
    ("size", "transport", "victim"),
    [
        (2, "peer", 1),
        (2, "host", 0),
        pytest.param(4, "host", 2, marks=pytest.mark.slow),
        pytest.param(4, "collective", 3, marks=pytest.mark.slow),
        pytest.param(4, "collective", 0, marks=pytest.mark.slow),
    ],
)
def test_a_killed_rank_is_named_whatever_the_timeout(size, transport, victim):
    errors = run_job(size, one_is_killed, transport, victim)
    assert sorted(errors) == [rank for rank in range(size) if rank != victim]
    for error in errors.values():
        assert error.startswith(f"rank {victim} did not come to the plan of layer 0 (call 2)")
        assert "it has ended" in error


def leaves_a_fork_behind():
    """The fork holds rank 1's sockets open until rank 0 has ended."""
    runtime = new_runtime(device="cpu", transport="peer", timeout=LONG)
    layer, first = warm_layer(runtime), runtime.engine.group.gather(os.getpid(), "test")[0]
    if runtime.rank == 0:
        with pytest.raises(ExchangeError) as error:
            layer(torch.ones(3, 8))
        return str(error.value)
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    while os.path.exists(f"/proc/{first}"):
        time.sleep(0.1)
    os._exit(0)


@pytest.mark.slow
def test_a_killed_ranks_forks_do_not_hide_it():
    assert run_job(2, leaves_a_fork_behind, seconds=30)[0].startswith("rank 1 did not come")


def another_trips_over_it(how):
    """Rank 0 meets the dead rank in a collective of the program's own, and leaves."""
    runtime = new_runtime(device="cpu", transport="peer", timeout=LONG)
    layer = warm_layer(runtime)
    if runtime.rank == 3:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    if runtime.rank == 0:
        leaving = runtime if how == "with" else contextlib.closing(runtime)
        with pytest.raises(RuntimeError), leaving:
            dist.recv(torch.zeros(1), 3)
        return None
    with pytest.raises(ExchangeError) as error:
        layer(torch.ones(3, 8))
    return str(error.value)


@pytest.mark.parametrize("how", ["close", pytest.param("with", marks=pytest.mark.slow)])
def test_the_first_cause_is_named(how):
    errors = run_job(4, another_trips_over_it, how)
    assert [errors[rank][:19] for rank in (1, 2)] == ["rank 3 did not come"] * 2, errors


def one_holds_pythons_lock():
    with new_runtime(device="cpu", transport="peer", timeout=LONG) as runtime:
        layer = warm_layer(runtime)
        if runtime.rank == 1:
            ctypes.PyDLL(None).sleep(8)
        return bool(layer(torch.ones(3, 8)).isfinite().all())


@pytest.mark.slow
def test_a_rank_that_is_only_silent_is_waited_for():
    assert run_job(2, one_holds_pythons_lock) == {0: True, 1: True}


def one_finishes_early(early):
    """It never closes its runtime, and multiprocessing ends it without `atexit`."""
    runtime = new_runtime(device="cpu", timeout=LONG)
    one_finishes_early.kept = layer = warm_layer(runtime)
    time.sleep(8 * (runtime.rank != early))
    return len(layer.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("early", [0, 1])
def test_a_rank_that_has_finished_is_not_taken_for_dead(early):
    assert run_job(2, one_finishes_early, early) == {0: 3, 1: 3}


class Counting:
    """A store that counts the keys that it is asked about."""

    def __init__(self, store):
        self.store, self.keys = store, Counter()

    def __getattr__(self, name):
        def call(keys, *args):
            self.keys[name] += len(keys) if isinstance(keys, list) else 1
            return getattr(self.store, name)(keys, *args)

        return call


def entries_read():
    with new_runtime(device="cpu", timeout=LONG) as runtime:
        health = runtime.engine.group.health
        store = Counting(health._heartbeat._store)
        with mock.patch.object(health._heartbeat, "_store", store):
            health.begin("a long wait")
            for _ in range(20):
                health.look_for_leavers("a long wait")
            waiting = store.keys["multi_get"]
            dist.barrier()
            health.blame("a long wait", [0])
            return waiting, store.keys["multi_get"] - waiting, health.failure


def test_one_rank_at_most_reads_everyones_entry(pools):
    waiting, blaming, failures = zip(*pools(4, "cpu").run(entries_read), strict=True)
    assert max(waiting) < 4
    assert sum(count >= 4 for count in blaming) == 1
    assert len(set(failures)) == 1 and "though every rank came to it" in failures[0]
