"""Thousands of checked rounds, with ranks that are threads of one process.

On a GPU each rank has a slice of the SMs, so the ranks truly run at once; processes would take
turns. Every round is a new call on the layers' own path: counted and placed on the device, lowered
once and replayed. No thread queues a wait before all have queued the signal, because streams of one
process can share a hardware queue. But the GPU runs behind them, and at each rank's own pace.
"""

import gc
import mmap
import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from overlap.a2a import Counters, Format, Kind, Rows
from overlap.a2a.host import HostTransport
from overlap.a2a.ops import NO_HANDSHAKE, Kernels, Reference, Transfer
from overlap.a2a.peer import PeerTransport
from overlap.a2a.peers import Peers
from overlap.a2a.shared_lowering import SharedLowering
from overlap.a2a.signals import Signals
from overlap.config import RuntimeConfig
from overlap.cuda import Stream, driver
from overlap.distributed import Group, Health, Topology
from overlap.runtime.automatic import Choice
from overlap.runtime.engine import Engine
from overlap.runtime.passes import Call, Pass
from overlap.sm_partition import Lanes, green

TOP_K, SHARES = 3, [(1,), (1,), (1, 1), (1, 4, 2)]
TRANSPORTS = {"peer": PeerTransport, "host": HostTransport}
#: With the copy engines, small calls still go by kernels, so the two take turns at the signals.
NAMES = [*TRANSPORTS, "peer copy_engines", "host copy_engines"]


class ThreadGroup(Group):
    def __init__(self, rank, values, barrier, device):
        self.rank, self.size, self.members = rank, len(values), list(range(len(values)))
        self.health = Health(device, 20.0)
        self._values, self._barrier = values, barrier

    def gather(self, value, purpose):
        self._values[self.rank] = value
        self._barrier.wait()
        gathered = list(self._values)
        self._barrier.wait()
        return gathered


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
                *green.streams(device, pairs[start : start + 1], 4),
            )
            for start in range(0, each * ranks, each)
        ]


class Echo(Pass):
    """Its results are its rows, plus those that the call's first pass has `kept`."""

    def __init__(self, rank, kept=None):
        self.rank, self.kept, self.key = rank, kept, kept is None

    def lower_chunk(self, plan, stream, this, chunk):
        exchange, job = this.exchange, Transfer(self.rank.row, self.exchange.spec.tokens)
        plan.call(stream, Echo.add, this, chunk)
        for piece in self.exchange.spec.pieces_of(chunk) if self.kept is None else ():
            rows = (exchange.received, exchange.results, exchange.handle.starts, piece)
            self.rank.transport.ops.copy(plan, stream, NO_HANDSHAKE, job, *rows)

    def add(self, chunk):
        exchange, rows = self.exchange, self.exchange.handle.rows
        pieces, bounds = exchange.spec.pieces_of(chunk), exchange.handle.bounds
        own = slice(bounds[pieces.start], bounds[pieces.stop])
        self.rank.pause()
        if self.kept is None:
            exchange.sums.x[own] = exchange.tokens.x[own]
        else:
            torch.add(exchange.tokens.x[own], self.kept[0][own], out=exchange.sums.x[own])
            torch.add(exchange.received.x[:rows], self.kept[1], out=exchange.results.x[:rows])


class Rank:
    """It counts the tokens whose sums come home wrong."""

    def __init__(self, group, lanes, name, ops, together, *, hidden, most_tokens, most_cycles):
        self.group, self.lanes, self.device = group, lanes, lanes.compute.device
        self.row, self._dice = Format(torch.float32, hidden, TOP_K), random.Random(group.rank)
        self._most_tokens, self._most_cycles = most_tokens, most_cycles
        with self.current():
            name, _, mover = name.partition(" ")
            self.transport = TRANSPORTS[name](
                ops, self.device, Peers(group), Counters(group.size, [])
            )
            self.transport.configure(RuntimeConfig(mover=mover or "sms"), lanes)
            self._wrong = torch.zeros((), dtype=torch.int64, device=self.device)
        group.health.peers, self.transport.least_piece_bytes = group.members, hidden * most_tokens
        partition = SimpleNamespace(lanes=lanes, whole=lanes)
        config, signals = RuntimeConfig(comm_sms=2), self.transport.signals
        one_node = Topology([], [0] * group.size, [group.members])
        self.engine = Engine(
            config, self.device, partition, self.transport, group, group, one_node, None
        )
        self.engine.automatic.choose = lambda _, most: Choice(SHARES[most % 4], alone=most % 4 == 0)

        def wait(plan, stream, *signal):
            if self.device.type == "cuda":
                plan.call(stream, together)
            Signals.wait(signals, plan, stream, *signal)

        signals.wait = wait
        self._rounds, self._open, self.seen = 0, deque(), Counter()

    @contextmanager
    def current(self):
        with driver.context(self.device), self.lanes.compute.use():
            yield

    def pause(self):
        if self._dice.random() >= (0.1 if self.group.rank == 1 else 0.02):
            return
        if self.device.type == "cpu":
            time.sleep(1e-3)
            return
        with self._dice.choice(self.lanes.queues()).use():
            torch.cuda._sleep(self._dice.randrange(self._most_cycles))

    def _new_rows(self, count):
        """Whole numbers, so that the sums are exact, and new ones every time."""
        return torch.randint(
            2**16, (count, self.row.hidden), dtype=torch.float32, device=self.device
        )

    def round(self, everywhere=False):
        """A forward pass, and the backward pass of the call before last. By default with random
        picks; else with the most tokens, which each go to as many ranks as they can.
        """
        ranks = torch.arange(self.group.size, device=self.device)
        count = self._most_tokens if everywhere else self._dice.randrange(self._most_tokens)
        ids = torch.randint(-1, len(ranks), (count, TOP_K), device=self.device)
        if everywhere:
            ids[:, : len(ranks)] = ranks[:TOP_K]
        copies = (ids[:, :, None] == ranks).any(1).sum(1, keepdim=True)
        tokens, few = Rows(self._new_rows(count), ids, ids.float()), self._most_tokens * len(ranks)
        self.pause()
        call = Call.begin(
            self.engine, tokens, self.row, layer=0, experts=len(ranks), grad=True, sizes=True,
            by_expert=False, few_picks=few,
        )  # fmt: skip
        self.seen["worst case" if call.handle.sized and not call.handle.runs else "counted"] += 1
        forward = Echo(self)
        forward.run(call, Kind.PLAN, tokens, self.row)
        self._check(forward, tokens.x, copies)
        self._open.append((call, (tokens.x, forward.exchange.received.x), copies))
        if len(self._open) > 2:
            call, kept, copies = self._open.popleft()
            backward, grad = Echo(self, kept), self._new_rows(len(copies))
            self.pause()
            backward.run(call, Kind.BACKWARD_DISPATCH, Rows(grad), self.row)
            self._check(backward, grad + kept[0], copies)
        self._rounds += 1

    def _check(self, done, rows, copies):
        self._wrong += (done.exchange.sums.x != rows * copies).any(1).sum()

    def outcome(self):
        """The rounds, and the wrong rows in them."""
        self.lanes.compute.synchronize()
        self.transport.raise_if_failed()
        assert self.seen["worst case"] and self.seen["counted"]
        return self._rounds, int(self._wrong)

    def close(self):
        self._open.clear()
        self.lanes.compute.synchronize()
        self.transport.close()


@contextmanager
def ranks_in_threads(count, device, name, ops, **sizes):
    """Gives a function that calls `work(rank)` on a thread for each."""
    Stream.current(device).synchronize()
    values, barrier = [None] * count, threading.Barrier(count, timeout=60)
    groups = [ThreadGroup(rank, values, barrier, device) for rank in range(count)]

    def run(rank, work):
        with rank.current():
            try:
                return work(rank)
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
        make = partial(Rank, name=name, ops=ops, together=barrier.wait, **sizes)
        ranks = list(threads.map(make, groups, slices(device, count)))
        try:
            yield on_each
        finally:
            on_each(Rank.close)


def play(rank, rounds, everywhere=False):
    for _ in range(rounds):
        rank.round(everywhere)


GPU, HOPPER = pytest.mark.gpu, pytest.mark.hopper


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("kind", "ops", "ranks", "rounds"),
    [
        pytest.param("cpu", Reference(), 2, 200, id="cpu"),
        pytest.param("cpu", Reference(), 2, 2000, id="long", marks=pytest.mark.slow),
        pytest.param("cuda", Kernels(hopper=True), 4, 500, id="hopper", marks=[GPU, HOPPER]),
        pytest.param("cuda", Kernels(hopper=False), 2, 500, id="portable", marks=GPU),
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
    with ranks_in_threads(ranks, device, name, ops, **sizes) as on_each:
        on_each(partial(play, rounds=rounds))
        assert on_each(Rank.outcome) == [(rounds, 0)] * ranks


@pytest.mark.parametrize("name", ["peer", "host"])
@pytest.mark.parametrize("ignored", [None, "SENT", "PUBLISHED"])
def test_a_planted_fault_gives_wrong_rows(name, ignored):
    """Rank 1 is slow, and the ranks do not wait for one signal. They do wait for its last piece,
    since a signal is lowered there, and they would otherwise hang instead of reading too soon.
    """
    wait, awaiting = Signals.wait, SharedLowering.awaiting

    def slow(signals, plan, stream, *signal):
        wait(signals, plan, stream, *signal)
        if signals.rank == 1:
            plan.call(stream, time.sleep, 5e-3)

    def careless(lowering, plan, stream, signal, piece):
        spec = lowering.spec
        if signal.name == ignored and piece < spec.chunks * spec.pieces_each - 1:
            return lowering.signals.handshake(spec.channel, awaits=signal)
        return awaiting(lowering, plan, stream, signal, piece)

    sizes = {"hidden": 64, "most_tokens": 40, "most_cycles": 1}
    with (
        mock.patch.object(Signals, "wait", slow),
        mock.patch.object(SharedLowering, "awaiting", careless),
        ranks_in_threads(2, torch.device("cpu"), name, Reference(), **sizes) as on_each,
    ):
        on_each(partial(play, rounds=20))
        assert any(wrong for _, wrong in on_each(Rank.outcome)) == (ignored is not None)


def held_bytes(device):
    """Of the process, and of PyTorch's allocator."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * mmap.PAGESIZE, torch.cuda.memory_reserved() if device.type == "cuda" else 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("kind", "ops", "rounds"),
    [
        pytest.param("cpu", Reference(), 5000, id="cpu"),
        pytest.param("cuda", Kernels(hopper=True), 20_000, id="hopper", marks=[GPU, HOPPER]),
    ],
)
def test_a_soak_gives_no_wrong_row_and_no_growth(name, kind, ops, rounds):
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    most = 400 if kind == "cuda" else 40
    sizes, held = {"hidden": 256, "most_tokens": most, "most_cycles": 200_000}, []
    with ranks_in_threads(2, device, name, ops, **sizes) as on_each:
        on_each(partial(play, rounds=4, everywhere=True))  # the buffers grow to their full size
        for _ in range(10):
            on_each(partial(play, rounds=rounds // 10))
            held.append(held_bytes(device))
            print(on_each(Rank.outcome), held[-1], flush=True)
        assert on_each(Rank.outcome) == [(rounds + 4, 0)] * 2
    print("bytes held after the first tenth, and at the end:", held[0], held[-1])
    assert all(last - first <= 4 * 2**20 for first, *_, last in zip(*held, strict=True)), held
