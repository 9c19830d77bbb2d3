"""Thousands of tagged rounds, with ranks that are threads of one process.

On a GPU each rank has a slice of the SMs, so the ranks truly run at once; processes would take
turns. The threads issue each step together, because streams of one process can share a hardware
queue, but the GPU runs far behind them and at each rank's own pace.
"""

import gc
import mmap
import random
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch

from overlap.a2a import Counters, Exchange, Format, Request, Rows, Tag
from overlap.a2a.ops import Kernels, Reference
from overlap.a2a.shared import SharedTransport
from overlap.cuda import Stream, driver
from overlap.distributed import Group, Health
from overlap.sm_partition import Lanes, green

TOP_K = 3


class ThreadGroup(Group):
    def __init__(self, rank, board, barrier, device):
        self.rank, self.size, self.members = rank, len(board), list(range(len(board)))
        self.health = Health(device, 20.0)
        self._board, self._barrier = board, barrier

    def gather(self, value, purpose):
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values


def slices(device, ranks):
    """For each rank, two comm SMs and an equal share of the rest."""
    if device.type == "cpu":
        return [Lanes.inline(device)] * ranks
    with driver.context(device):
        pairs, _ = green.split(device, driver.sm_count(device) // 2, 2)
        each = len(pairs) // ranks
        return [
            Lanes.of(
                *green.streams(device, pairs[start + 1 : start + each], 1),
                *green.streams(device, pairs[start : start + 1], 2),
            )
            for start in range(0, each * ranks, each)
        ]


class Rank:
    """It adds its number to the rows that it gets, and counts the wrong sums at home."""

    def __init__(self, group, lanes, name, ops, *, hidden, most_tokens, most_cycles):
        self.group, self.lanes, self.device = group, lanes, lanes.compute.device
        self.row, self._dice = Format(torch.float32, hidden, TOP_K), random.Random(group.rank)
        self._most_tokens, self._most_cycles = most_tokens, most_cycles
        with self.current():
            counters = Counters(group.size, [])
            self.transport = SharedTransport(name, ops, self.device, group, counters)
            self._wrong = torch.zeros((), dtype=torch.int64, device=self.device)
        self._calls = self._rounds = 0
        self._planned = deque(maxlen=7)

    @contextmanager
    def current(self):
        with driver.context(self.device), self.lanes.compute.use():
            yield

    def plan(self, tokens=None, chunks=2):
        """For random tokens and picks, or for so many tokens that each go everywhere."""
        ranks = torch.arange(self.group.size, device=self.device)
        count = tokens or self._dice.randrange(self._most_tokens)
        ids = torch.randint(-1, len(ranks), (count, TOP_K), device=self.device)
        if tokens:
            ids[:, : len(ranks)] = ranks
        goes = (ids[:, :, None] == ranks).any(1).float()
        copies, added = goes.sum(1, keepdim=True), (goes * ranks).sum(1, keepdim=True)
        self._calls += 1
        tag = Tag.first(0, self._calls, False, len(ranks), self.row)
        rows = Rows(self.row.empty(count, self.device).x, ids)
        plan = self.transport.plan(Request(rows, tag, chunks, self.lanes.compute))
        self._planned.append((plan, tag, copies, added))

    def _pause(self):
        if self._dice.random() >= (0.2 if self.group.rank == 1 else 0.02):
            return
        if self.device.type == "cpu":
            time.sleep(1e-3)
            return
        with self._dice.choice([self.lanes.compute, self.lanes.send, self.lanes.receive]).use():
            torch.cuda._sleep(self._dice.randrange(self._most_cycles))

    def round(self):
        """Yields after each step, which every rank must issue before any issues the next.

        It takes the last few plans in turn, so that the sizes change in every round.
        """
        plan, tag, copies, added = self._planned[self._rounds % len(self._planned)]
        transport, lanes, row = self.transport, self.lanes, self.row
        compute, comm = [lanes.compute], [lanes.send, lanes.receive]
        # Whole numbers, so that the sums are exact, and new ones in every round.
        tokens = torch.randint(2**16, (plan.tokens, row.hidden), device=self.device).float()
        out, back = (
            tag.then(s, row) for s in (Exchange.FORWARD_DISPATCH, Exchange.FORWARD_COMBINE)
        )
        dispatch = transport.dispatch(plan, lanes, Rows(tokens), out)
        combine = transport.combine(plan, lanes, row, back)

        def experts(chunk):
            rows = dispatch.rows.x[plan.chunks[chunk].rows]
            torch.add(rows, transport.rank, out=combine.reserve(chunk).x)
            combine.offer(chunk)

        for action, waiting, awaited in (
            (dispatch.send, comm, compute),
            (dispatch.receive, [], []),
            (dispatch.collect, compute, comm),
            (experts, [], []),
            (combine.send, comm, compute),
            (combine.receive, [], []),
        ):
            for stream, other in product(waiting, awaited):
                stream.wait(other.record())
            self._pause()
            for chunk in range(len(plan.chunks)):
                action(chunk)
            yield
        for stream in comm:
            lanes.compute.wait(stream.record())
        self._wrong += (combine.result.x != tokens * copies + added).any(1).sum()
        self._rounds += 1

    def outcome(self):
        """The rounds, and the wrong rows in them."""
        self.lanes.compute.synchronize()
        self.transport.raise_if_failed()
        return self._rounds, int(self._wrong)

    def close(self):
        self.lanes.compute.synchronize()
        self.transport.close()


@contextmanager
def ranks_in_threads(count, device, name, ops, **sizes):
    """Gives the ranks, and a function that calls `work(rank, together)` on a thread for each."""
    Stream.current(device).synchronize()
    board, barrier = [None] * count, threading.Barrier(count, timeout=60)
    groups = [ThreadGroup(rank, board, barrier, device) for rank in range(count)]

    def run(rank, work):
        with rank.current():
            try:
                return work(rank, barrier.wait)
            except BaseException:
                barrier.abort()
                rank.group.health.fail("the test failed")
                raise

    def on_each(work):
        jobs = [threads.submit(run, rank, work) for rank in ranks]
        for job in sorted(
            jobs, key=lambda j: isinstance(j.exception(), threading.BrokenBarrierError)
        ):
            job.result()
        return [job.result() for job in jobs]

    with ThreadPoolExecutor(count) as threads:
        make = partial(Rank, name=name, ops=ops, **sizes)
        ranks = list(threads.map(make, groups, slices(device, count)))
        try:
            yield ranks, on_each
        finally:
            on_each(lambda rank, _: rank.close())


def play(rank, together, rounds, tokens=None):
    rank.plan(tokens)
    for _ in range(rounds):
        for _ in rank.round():
            together()


GPU, HOPPER = pytest.mark.gpu, pytest.mark.hopper


@pytest.mark.parametrize("name", ["peer", "host"])
@pytest.mark.parametrize(
    ("kind", "ops", "ranks", "rounds"),
    [
        pytest.param("cpu", Reference(), 2, 500, id="cpu"),
        pytest.param("cpu", Reference(), 2, 2000, id="long", marks=pytest.mark.slow),
        pytest.param("cuda", Kernels(hopper=True), 4, 2000, id="hopper", marks=[GPU, HOPPER]),
        pytest.param("cuda", Kernels(hopper=False), 2, 2000, id="portable", marks=GPU),
        pytest.param("cuda", Kernels(hopper=False), 8, 50, id="eight", marks=GPU),
    ],
)
def test_every_round_is_exact(name, kind, ops, ranks, rounds):
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    sizes = {
        "hidden": 1024,
        "most_tokens": 1200 if kind == "cuda" else 40,
        "most_cycles": 4_000_000,
    }
    with ranks_in_threads(ranks, device, name, ops, **sizes) as (_, on_each):
        for _ in range(rounds // 25):
            on_each(partial(play, rounds=25))
        assert on_each(lambda rank, _: rank.outcome()) == [(rounds, 0)] * ranks


def held_bytes(device):
    """Of the process, and of PyTorch's allocator."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * mmap.PAGESIZE, torch.cuda.memory_reserved() if device.type == "cuda" else 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["peer", "host"])
@pytest.mark.parametrize(
    ("kind", "ops", "rounds"),
    [
        pytest.param("cpu", Reference(), 5000, id="cpu"),
        pytest.param("cuda", Kernels(hopper=True), 100_000, id="hopper", marks=[GPU, HOPPER]),
    ],
)
def test_a_soak_gives_no_wrong_row_and_no_growth(name, kind, ops, rounds):
    """One thread issues both ranks' rounds, which is faster than two that take turns."""
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    most = 400 if kind == "cuda" else 40
    sizes, held = {"hidden": 256, "most_tokens": most, "most_cycles": 200_000}, []
    with (
        ranks_in_threads(2, device, name, ops, **sizes) as (ranks, on_each),
        driver.context(device),
    ):
        on_each(partial(play, rounds=1, tokens=most))  # buffers grow on all ranks at once
        for done in range(rounds):
            if done and done % (rounds // 10) == 0:
                held.append(held_bytes(device))
                print(on_each(lambda rank, _: rank.outcome()), held[-1], flush=True)
            if done % 100 == 0:
                on_each(lambda rank, _, chunks=1 if done % 700 else 3: rank.plan(chunks=chunks))
            left = {rank: rank.round() for rank in ranks}
            while left:
                for rank, steps in list(left.items()):
                    with rank.lanes.compute.use():
                        if next(steps, "ended"):
                            del left[rank]
        assert on_each(lambda rank, _: rank.outcome()) == [(rounds + 1, 0)] * 2
        held.append(held_bytes(device))
    print("bytes held after the first tenth, and at the end:", held[0], held[-1])
    assert all(last - first <= 4 * 2**20 for first, *_, last in zip(*held, strict=True)), held
