"""The kernels against their twins, bit for bit, and the twins against worked examples."""

import pytest
import torch

from overlap.a2a import Format, Rows
from overlap.a2a.capacity import Capacity, Layout, Problem
from overlap.a2a.ops import OPEN, Alarm, Kernels, Places, Placing, Reference
from overlap.a2a.ops.kernels import _spread
from overlap.a2a.plan import cut, report_width
from overlap.cuda import Stream, driver

KERNELS = [
    pytest.param(Kernels(hopper=True), id="hopper", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    pytest.param(Kernels(hopper=False), id="portable", marks=pytest.mark.gpu),
]


def plan(ops, ids, ranks, experts, bounds):
    shape = (len(ids), min(ids.shape[1], ranks), 2)
    routes = torch.full(shape, -7, dtype=torch.int32, device=ids.device)
    reports = ids.new_full((len(bounds) - 1, report_width(ranks, experts)), -7)
    with driver.context(ids.device):
        ops.plan(Stream.current(ids.device), OPEN, ids, routes, reports, bounds, ranks)
    return routes, reports


def test_a_worked_plan():
    ids = torch.tensor([[3, 0], [1, 0], [-1, 2], [2, 9]])
    routes, reports = plan(Reference(), ids, ranks=2, experts=4, bounds=[0, 3, 4])
    none = [-1, -1]
    assert routes.tolist() == [[[0, 0], [1, 0]], [[0, 1], none], [[1, 1], none], [[1, 0], none]]
    assert reports.tolist() == [[3, 0, 2, 2, 2, 1, 1, 1], [1, 9, 0, 1, 0, 0, 1, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "top_k", "ranks", "experts", "chunks"),
    [
        (0, 2, 2, 4, 4),
        (1, 1, 1, 1, 1),
        (9001, 8, 8, 256, 1),
        (5000, 8, 256, 512, 5),
        (77, 40, 3, 42, 64),
    ],
)
def test_the_plan_kernel_equals_its_twin(tokens, top_k, ranks, experts, chunks):
    ids = torch.randint(-1, experts, (tokens, top_k), device="cuda")
    arguments = (ids, ranks, experts, cut(tokens, chunks, 1, 1))
    got, want = plan(Kernels(hopper=False), *arguments), plan(Reference(), *arguments)
    assert all(map(torch.equal, got, want))


def lay_out(ops, reports, ranks, placing):
    pieces, fault = reports.shape[1], torch.zeros(5, dtype=torch.int32, pin_memory=reports.is_cuda)
    layout = Layout(*(reports.new_full((pieces, n), -7, dtype=torch.int32) for n in (ranks, 2)))
    with driver.context(reports.device):
        stream = Stream.current(reports.device)
        ops.lay_out(stream, OPEN, Alarm(fault.numpy()), reports, placing, layout)
    return [part.tolist() for part in (*layout, fault)]


def test_a_worked_layout():
    """Two chunks of one piece. Rank 1 has three picks in the second, and room for two."""
    counts = torch.tensor([[[1, 1], [0, 2]], [[1, 0], [1, 1]]])
    reports = torch.cat([torch.zeros_like(counts), counts, counts], 2)
    first, remote, fault = lay_out(Reference(), reports, 2, Placing(Capacity(9, 2, 10), 2, 0, 5))
    assert (first, remote) == ([[1, 0], [11, -1]], [[0, 1], [0, 1]])
    assert fault == [Problem.CHUNK_FULL, 5, 1, 3, 2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sources", "ranks", "rank"), [(1, 1, 0), (1, 40, 0), (3, 3, 1), (40, 40, 39)]
)
@pytest.mark.parametrize("trouble", ["none", "full", "chunk full", "bad id"])
def test_the_layout_kernel_equals_its_twin(sources, ranks, rank, trouble):
    reports = torch.randint(50, (sources, 6, report_width(ranks, 3 * ranks)), device="cuda")
    reports[:, :, 1] = 0
    reports[-1, 4, 1] = -9 * (trouble == "bad id")
    mean = 3 * 3 * ranks * 49 // 2
    room = Capacity(
        mean if trouble == "full" else 10**6, mean - 9 if "chunk" in trouble else 10**6, 7000
    )
    arguments = (reports, ranks, Placing(room, 2, rank, 3))
    assert lay_out(Kernels(hopper=False), *arguments) == lay_out(Reference(), *arguments)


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
def test_moving_kernels_equal_their_twins(kernels, in_flight, dtype, hidden, top_k, ranks):
    device, tokens = torch.device("cuda", torch.cuda.current_device()), 333
    stream = Stream(device, torch.cuda.current_stream(), sms=3)
    ids = torch.randint(-1, 2 * ranks, (tokens, top_k), device=device)
    ids[5] = -1
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    sent = Rows(x, ids, torch.randn(tokens, top_k, device=device))
    routes, _ = plan(Reference(), ids, ranks, 2 * ranks, [0, tokens])
    row = Format(dtype, hidden, top_k, ids=True, weights=True)

    def blank(rows):
        made = row.empty(rows, device)
        return Rows(*(part.fill_(5) for part in made.tensors()))

    def run(ops):
        boxes, first = [blank(tokens + ranks) for _ in range(ranks)], list(range(ranks))
        copied, summed = blank(tokens + 2), blank(tokens)
        with driver.context(device):
            ops.dispatch(
                stream, OPEN, sent, routes, Places([None, *boxes[1:]], first), 2, in_flight
            )
            ops.copy(stream, OPEN, boxes[1][:tokens], copied[1:-1], writes_in_flight=in_flight)
            sources = Places([Rows(box.x, None, box.weights) for box in boxes], first)
            ops.combine(
                stream, OPEN, Rows(summed.x, None, summed.weights), routes, sources, in_flight
            )
        return [part for rows in (*boxes, copied, summed) for part in rows.tensors()]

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
