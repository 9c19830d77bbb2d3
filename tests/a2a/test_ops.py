"""The kernels against their reference, bit for bit, and the reference against worked examples."""

import numpy as np
import pytest
import torch

from overlap.a2a import Format, Handle, Rows
from overlap.a2a.counts import Arrivals, Cut, even_bounds
from overlap.a2a.faults import NO_RECORD, ErrorRecord, Problem
from overlap.a2a.handle import Counting
from overlap.a2a.ops import NO_HANDSHAKE, Handshake, Kernels, Reference, Transfer
from overlap.a2a.ops.kernels import _spread
from overlap.a2a.rows import Buffers
from overlap.a2a.signals import behind
from overlap.cuda import Stream, at_once, host_words

KERNELS = [
    pytest.param(Kernels(hopper=True), id="hopper", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    pytest.param(Kernels(hopper=False), id="portable", marks=pytest.mark.gpu),
]
NONE = [-1, -1]


class Node:
    """Counts the picks of each rank, and then places each one's rows."""

    def __init__(self, ops, picks, experts, pieces=1, blocks=1, ranks=None, packed=False):
        self.ops, self.device, ranks = ops, picks[0].device, ranks or len(picks)
        self.stream = Stream.of_caller(self.device)
        self.handshake = Handshake(progress=picks[0].new_zeros(4, dtype=torch.int32), stride=1)
        cut = Cut(picks[0].shape[1], experts, ranks, 0, pieces, blocks, True, packed)
        memory = host_words(len(picks) * ranks * pieces * cut.width, torch.int64, self.device)
        self.counts = memory.fill_(-7).view(len(picks), ranks, pieces, cut.width)
        self.stamps = host_words(ranks, torch.int32, self.device).numpy()
        self.countings = [
            Counting(cut._replace(rank=rank), ids, even_bounds(len(ids), pieces), 3, counts)
            for rank, (ids, counts) in enumerate(zip(picks, self.counts, strict=True))
        ]
        self.routes = [counting.allocate().fill_(-7) for counting in self.countings]
        with at_once(self.device) as plan:
            for counting in self.countings:
                ops.count(plan, self.stream, self.handshake, NO_RECORD, counting.cut, counting)
        self.stream.resolved().synchronize()

    def place(self, rank, room=10**9, capacity=0):
        """The routes, the starts and the error record."""
        counting, fault = self.countings[rank], host_words(5, torch.int32, self.device)
        counting.room, counting.capacity, cut = room, capacity, counting.cut
        starts = counting.ids.new_full((cut.pieces + 1,), -7, dtype=torch.int32)
        errors = ErrorRecord(fault.numpy()) if capacity else NO_RECORD
        # With fewer counts than ranks it is a mirror.
        counts = np.broadcast_to(
            self.counts.flatten(1).numpy(), (cut.ranks, self.counts[0].numel())
        )
        with at_once(self.device) as plan:
            self.ops.place(
                plan, self.stream, self.handshake, errors,
                cut, counting, self.routes[rank], starts, counting.counts if cut.packed else counts,
                self.stamps,
            )  # fmt: skip
        return self.routes[rank].tolist(), starts.tolist(), fault.tolist()


def test_worked_counts():
    picks = [torch.zeros(0, 2).long(), torch.tensor([[3, 0], [1, 0], [-1, 2], [2, 9]])]
    # Rank 1's own records come first. Each has the rows, the picks, a bad id, and the experts'.
    own, other = Node(Reference(), picks, experts=4, pieces=2).counts[1].tolist()
    assert own == [[1, 1, 0, 0, 1], [2, 2, 9, 2, 0]]
    assert other == [[2, 3, 0, 2, 1], [0, 0, 9, 0, 0]]


def test_a_worked_placement():
    """Rank 0 gets rank 2's rows and then rank 1's, piece by piece."""
    picks = [[[0, 1], [2, 2]], [[0, 2], [0, -1], [1, 0], [0, 0]], [[0, 1], [0, 2]]]
    node = Node(Reference(), list(map(torch.tensor, picks)), experts=3, pieces=2)
    assert node.place(0)[1] == [0, 3, 6]
    assert node.place(1)[0] == [[[0, 1], [2, 0]], [[0, 2], NONE], [[0, 4], [1, 0]], [[0, 5], NONE]]
    assert node.place(2)[0] == [[[0, 0], [1, 1]], [[0, 3], [2, 0]]]
    assert node.place(1, room=5)[0][3] == [NONE, NONE]
    assert node.place(0, room=5)[1] == [0, 3, 5]
    assert node.place(1, capacity=7)[1:] == ([0, 0, 0], [Problem.FULL, 3, 0, 8, 7])


@pytest.mark.parametrize(
    ("ranks", "pieces", "mirror"), [(2, 1, False), (16, 6, False), (5, 3, True)]
)
def test_senders_fill_each_ranks_rows_exactly_once(ranks, pieces, mirror):
    torch.manual_seed(ranks)
    picks = [torch.randint(-1, 2 * ranks, (17 + 5 * n, 3)) for n in range(1 if mirror else ranks)]
    node = Node(Reference(), picks, 2 * ranks, pieces, ranks=ranks)
    placed = [node.place(rank) for rank in range(len(picks))]
    for target, (_, starts, _) in enumerate(placed):
        written = []
        for source, (routes, _, _) in enumerate(placed):
            bounds = node.countings[source].bounds
            for piece in range(pieces):
                rows = [
                    row
                    for token in routes[bounds[piece] : bounds[piece + 1]]
                    for rank, row in token
                    if rank not in (-1, source) and (mirror or rank == target)
                ]
                assert all(starts[piece] <= row < starts[piece + 1] for row in rows)
                written += rows
        assert sorted(written) == list(range(starts[-1])) != []
        ring = np.arange(ranks)
        records = node.counts.numpy()[(target - ring) % len(picks), ring]
        assert Arrivals.of(records, 0, 1).starts == starts


@pytest.mark.gpu
@pytest.mark.parametrize("trouble", ["none", "no room", "full", "bad id", "out of step", "packed"])
@pytest.mark.parametrize(
    ("tokens", "top_k", "sources", "ranks", "experts", "pieces", "blocks"),
    [
        (0, 2, 2, 2, 4, 4, 1),
        (1, 1, 1, 1, 1, 1, 1),
        (9001, 8, 8, 8, 256, 1, 32),
        (5000, 8, 1, 256, 512, 5, 3),
        (77, 40, 3, 3, 42, 64, 1),
        (300, 4, 40, 40, 40, 2, 2),
    ],
)
def test_counts_and_routes_equal_the_reference(
    trouble, tokens, top_k, sources, ranks, experts, pieces, blocks
):
    picks = [
        torch.randint(-1, experts, (tokens + 3 * n * bool(tokens), top_k)) for n in range(sources)
    ]
    if trouble == "bad id":
        picks[-1][-1:, 0] = 2**32 + 1

    def run(ops, device):
        there = [ids.to(device) for ids in picks]
        node = Node(ops, there, experts, pieces, blocks, ranks, trouble == "packed")
        node.stamps[-1] = trouble == "out of step"
        room = tokens // 2 if trouble == "no room" else 10**9
        capacity = {"full": 1 + tokens // 2, "out of step": 10**9}.get(trouble, 0)
        return node.counts.tolist(), [node.place(rank, room, capacity) for rank in {0, sources - 1}]

    assert run(Kernels(hopper=False), "cuda") == run(Reference(), "cpu")


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("in_flight", [0, 30_000])
@pytest.mark.parametrize(
    ("dtype", "hidden", "top_k", "ranks"),
    [
        (torch.bfloat16, 7168, 8, 8),
        (torch.bfloat16, 2880, 20, 24),
        (torch.float16, 1001, 3, 2),
        (torch.float32, 7, 2, 4),
        (torch.float32, 4100, 40, 3),
    ],
    ids=str,
)
def test_moving_kernels_equal_the_reference(kernels, in_flight, dtype, hidden, top_k, ranks):
    device, tokens = torch.device("cuda", torch.cuda.current_device()), 333
    ids = torch.randint(-1, 2 * ranks, (tokens, top_k))
    ids[5] = -1
    routes, starts, _ = Node(Reference(), [ids], 2 * ranks, pieces=2, ranks=ranks).place(0)
    routes, starts = (torch.tensor(part, device=device).int() for part in (routes, starts))
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    sent = Rows(x, ids.to(device), torch.randn(tokens, top_k, device=device))
    handle, stream = (
        Handle(None, tokens, 2, even_bounds(tokens, 2), routes),
        Stream(device, None, 3),
    )
    out = Transfer(Format(dtype, hidden, top_k, True, True), tokens, in_flight, ranks, 0, 2)
    back = out._replace(row=out.row._replace(ids=False))

    def blank(job, rows):
        return Rows(*(p if p is None else p.fill_(5) for p in astuple(job.row.empty(rows, device))))

    def astuple(rows):
        return rows.x, rows.ids, rows.weights

    def run(ops):
        received, copied = (blank(out, int(starts[-1]) + 2) for _ in range(2))
        summed, buffers = blank(back, tokens), Buffers.of([received] * ranks)
        with at_once(device) as plan:
            for piece in (0, 1):
                ops.dispatch(plan, stream, NO_HANDSHAKE, out, sent, handle, piece, buffers)
                ops.combine(plan, stream, NO_HANDSHAKE, back, summed, handle, piece, buffers)
            ops.copy(plan, stream, NO_HANDSHAKE, out, received, copied, starts, 1, writes=True)
        return [part for rows in (received, copied, summed) for part in rows.tensors()]

    for number, (got, want) in enumerate(zip(run(kernels), run(Reference()), strict=True)):
        assert torch.equal(got, want), number


def test_a_paced_transfer_is_the_same_on_any_larger_budget():
    def launches(sms):
        stream = Stream(torch.device("cpu"), None, sms)
        return [
            _spread(stream, most, 9999, n) for most, n in ((32, 6), (16, 42), (32, 640), (32, 0))
        ]

    assert launches(2) == [(2, 3), (2, 16), (2, 32), (2, 32)]
    assert launches(10) == [(2, 3), (2, 16), (10, 32), (10, 32)]


def test_epochs_compare_across_the_wrap():
    epochs = np.array([2**32 - 1, 0, 1, 2], dtype=np.uint32)
    assert behind(epochs, 1).tolist() == [True, True, False, False]
    assert not behind(epochs, 2**32 - 1).any()
