"""Thousands of tagged rounds, with ranks that are threads of one process.

On a GPU each rank has a slice of the SMs, so the ranks truly run at once; processes would take
turns. The threads issue each step together, because streams of one process can share a hardware
queue, but the GPU runs far behind them and at each rank's own pace.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from overlap.a2a import Counters, Format, Group, Health, Request, Rows, Stage, Tag
from overlap.a2a.ops import Kernels, Twins
from overlap.a2a.shared import SharedTransport
from overlap.cuda import Stream, driver
from overlap.sm_partition import Lanes, green

HIDDEN, TOP_K, CHUNKS, ROUNDS_A_PLAN = 1024, 3, 2, 25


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


def one_round(transport, plan, lanes, tag, tokens, together, pause):
    """Each rank adds its number to the rows that it gets. Returns the sums at home."""
    compute, comm = lanes.compute, (lanes.send, lanes.receive)

    def step(action, after=()):
        for stream in comm if after == (compute,) else [compute] * bool(after):
            for other in after:
                stream.wait(other.record())
        pause()
        for chunk in range(CHUNKS):
            action(chunk)
        together()

    def experts(chunk):
        rows = dispatch.rows.x[plan.chunks[chunk].rows]
        torch.add(rows, transport.rank, out=combine.reserve(chunk).x)
        combine.offer(chunk)

    row = Format(tokens.dtype, HIDDEN, TOP_K)
    dispatch = transport.dispatch(plan, lanes, Rows(tokens), tag.then(Stage.FORWARD_DISPATCH, row))
    combine = transport.combine(plan, lanes, row, tag.then(Stage.FORWARD_COMBINE, row))
    step(dispatch.send, after=(compute,))
    step(dispatch.receive)
    step(dispatch.collect, after=comm)
    step(experts)
    step(combine.send, after=(compute,))
    step(combine.receive)
    for stream in comm:
        compute.wait(stream.record())
    return combine.result.x


def run_rank(group, barrier, lanes, name, ops, rounds):
    device, ranks = lanes.compute.device, group.size
    dice, wrong = random.Random(group.rank), []

    def pause():
        if dice.random() < (0.2 if group.rank == 1 else 0.02):
            if device.type == "cpu":
                return time.sleep(1e-3)
            with dice.choice([lanes.compute, lanes.send, lanes.receive]).use():
                torch.cuda._sleep(dice.randrange(4_000_000))
        return None

    with driver.context(device), lanes.compute.use():
        transport = SharedTransport(name, ops, device, group, Counters(ranks, []))
        try:
            for call in range(rounds // ROUNDS_A_PLAN):
                count = dice.randrange(1200 if device.type == "cuda" else 40)
                ids = torch.randint(-1, ranks, (count, TOP_K), device=device)
                goes = (ids[:, :, None] == torch.arange(ranks, device=device)).any(1).float()
                copies = goes.sum(1, keepdim=True)
                added = (goes * torch.arange(ranks, device=device)).sum(1, keepdim=True)
                row = Format(torch.float32, HIDDEN, TOP_K)
                tag = Tag.first(0, call, False, ranks, row)
                plan = transport.plan(
                    Request(Rows(row.empty(count, device).x, ids), tag, CHUNKS, lanes.compute)
                )
                for _ in range(ROUNDS_A_PLAN):
                    # Whole numbers, so that the sums are exact, and new ones in every round.
                    tokens = torch.randint(2**16, (count, HIDDEN), device=device).float()
                    sums = one_round(transport, plan, lanes, tag, tokens, barrier.wait, pause)
                    wrong.append((sums != tokens * copies + added).any(1).sum())
            lanes.compute.synchronize()
            transport.raise_if_failed()
            barrier.wait()
        except BaseException:
            barrier.abort()
            group.health.fail("the test failed")
            raise
        finally:
            lanes.compute.synchronize()
            transport.close()
        return len(wrong), int(torch.stack(wrong).sum())


GPU, HOPPER = pytest.mark.gpu, pytest.mark.hopper


@pytest.mark.parametrize("name", ["peer", "host"])
@pytest.mark.parametrize(
    ("kind", "ops", "ranks", "rounds"),
    [
        pytest.param("cpu", Twins(), 2, 500, id="cpu"),
        pytest.param("cpu", Twins(), 2, 2000, id="long", marks=pytest.mark.slow),
        pytest.param("cuda", Kernels(hopper=True), 4, 2000, id="hopper", marks=[GPU, HOPPER]),
        pytest.param("cuda", Kernels(hopper=False), 2, 2000, id="portable", marks=GPU),
        pytest.param("cuda", Kernels(hopper=False), 8, 50, id="eight", marks=GPU),
    ],
)
def test_every_round_is_exact(name, kind, ops, ranks, rounds):
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    Stream.current(device).synchronize()
    board, barrier, lanes = (
        [None] * ranks,
        threading.Barrier(ranks, timeout=60),
        slices(device, ranks),
    )
    with ThreadPoolExecutor(ranks) as threads:
        jobs = [
            threads.submit(
                run_rank,
                ThreadGroup(r, board, barrier, device),
                barrier,
                lanes[r],
                name,
                ops,
                rounds,
            )
            for r in range(ranks)
        ]
    for job in sorted(
        jobs, key=lambda job: isinstance(job.exception(), threading.BrokenBarrierError)
    ):
        assert job.result() == (rounds, 0)
