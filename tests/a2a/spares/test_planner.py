"""The tables and the physical ids, and on a GPU the kernels against their reference."""

import numpy as np
import pytest
import torch

from overlap.a2a.counts import COLUMNS
from overlap.a2a.ops import NO_HANDSHAKE, Kernels
from overlap.a2a.rows import Blocks
from overlap.a2a.spares.kernels import SpareKernels
from overlap.a2a.spares.ops import Assignment, Lent, Move, Part, Planning, SpareReference
from overlap.a2a.spares.planner import TICKETS, Sizes, assign, is_level, plan
from overlap.cuda import Stream, at_once, host_words
from overlap.schedulers import costs
from tests.a2a.spares.common import GRANITE

ON_NVLINK = costs.least_picks_of_a_copy(costs.NVLINK)


def test_a_worked_plan():
    """The mean is 40. Rank 2 is filled to it, and then rank 1 by what is now the busiest expert."""
    table = plan([60, 40, 10, 5, 5, 0], Sizes(3, 2, 2), 1)
    assert table[0].tolist() == [[-1, -1], [1, -1], [0, -1]]
    assert table[1:, 1:, 0].tolist() == [[0, 0], [25 * TICKETS // 40, 35 * TICKETS // 60]]


def test_a_copy_pays_from_about_as_many_picks_as_the_link_is_slower_than_the_gemms():
    assert (ON_NVLINK, costs.least_picks_of_a_copy(costs.PCIE)) == (2267, 17895)


@pytest.mark.parametrize(
    ("picks", "copies"),
    [
        ([500, 500, 500, 500], 0),
        ([0, 0, 0, 0], 0),
        ([599, 401, 500, 500], 0),
        ([600, 400, 500, 500], 1),
        ([700, 434, 433, 433], 1),
        ([2000, 0, 0, 0], 3),
    ],
)
def test_only_copies_that_pay_are_made(picks, copies):
    assert (plan(picks, Sizes(4, 1, 2), 100)[0] >= 0).sum() == copies
    assert is_level(np.array(picks), 100) == (copies == 0)


def loads(ids, sizes, least):
    """Of ranks that share these ids evenly."""
    experts, each = sizes.ranks * sizes.local, sizes.local + sizes.slots
    table = torch.from_numpy(plan(ids.flatten().bincount(minlength=experts).tolist(), sizes, least))
    physical = assign(ids, table, sizes, 0)
    own = torch.arange(experts).view(sizes.ranks, -1)
    assert torch.equal(torch.cat([own, table[0]], 1).flatten()[physical], ids)
    return (physical // each).flatten().bincount(minlength=sizes.ranks).double()


@pytest.mark.parametrize(
    ("slots", "least", "most"), [(4, 1, 1.002), (4, ON_NVLINK, 1.025), (2, ON_NVLINK, 1.03)]
)
def test_the_granite_trace_is_levelled_on_eight_ranks(slots, least, most):
    layers = [torch.from_numpy(ids).repeat(8 * 8192 // len(ids), 1) for ids in GRANITE]
    found = [loads(ids, Sizes(8, 4, slots), least) for ids in layers]
    assert np.mean([one.max() / one.mean() for one in found]) <= most


@pytest.mark.parametrize("seed", range(40))
def test_no_rank_ends_up_busier_and_none_both_lends_and_holds(seed):
    random = np.random.default_rng(seed)
    sizes, least = Sizes(*random.integers(1, 9, 3).tolist()), int(random.choice([1, 50, 400]))
    odds = torch.from_numpy(random.exponential(size=sizes.ranks * sizes.local) ** 3)
    ids = torch.multinomial(odds, 6000, True, generator=torch.manual_seed(seed)).view(-1, 2)
    assert loads(ids, sizes, least).max() <= (ids // sizes.local).flatten().bincount().max()
    experts = plan(ids.flatten().bincount(minlength=len(odds)).tolist(), sizes, least)[0]
    assert not {*(experts[experts >= 0] // sizes.local)} & {*np.flatnonzero(experts[:, 0] >= 0)}
    assert all(len({*held[held >= 0]}) == (held >= 0).sum() for held in experts)


def test_every_run_of_tokens_is_shared_as_the_whole_is():
    sizes, ids = Sizes(4, 1, 1), torch.zeros(4096, 1, dtype=torch.int64)
    physical = assign(ids, torch.from_numpy(plan([4096, 0, 0, 0], sizes, 1)), sizes, 12345)
    for chunk in physical.view(16, -1):
        assert ((chunk // 2).bincount() - 64).abs().max() <= 2


def both(device):
    yield SpareReference(), torch.device("cpu")
    yield SpareKernels(Kernels(hopper=torch.cuda.get_device_capability() == (9, 0))), device


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_the_kernels_plan_and_assign_as_the_reference_does(seed):
    random, results = np.random.default_rng(seed), []
    sizes = Sizes(*(int(random.choice(n)) for n in ([2, 3, 8, 32], [1, 4, 70], [1, 4])))
    how = Planning(sizes, 3, int(random.choice([1, 300])), seed % 2)
    shape, gpu = (sizes.ranks, sizes.ranks * (COLUMNS + sizes.local)), torch.device("cuda", 0)
    counts = host_words(shape[0] * shape[1], torch.int64, gpu).numpy().reshape(shape)
    counts[:] = 40 * random.exponential(size=shape) ** 4
    ids = torch.from_numpy(random.integers(-2, sizes.ranks * sizes.local + 1, (777, 3)))
    for ops, device in both(gpu):
        table = torch.full((3, sizes.ranks, sizes.slots), 7, dtype=torch.int32, device=device)
        one = Assignment(ids.to(device), len(ids), 99_000 * seed, table, ids.to(device, copy=True))
        with at_once(device) as launches:
            ops.plan(launches, Stream.of_caller(device), NO_HANDSHAKE, how, counts, one)
            ops.assign(launches, Stream.of_caller(device), how, one)
        results.append([one.table.cpu(), one.physical.cpu()])
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("operation", ["lend", "collect"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [7, 40_008])
def test_the_kernels_move_tensors_as_the_reference_does(operation, dtype, width):
    sizes, results = Sizes(4, 3, 2), []
    table = torch.tensor([[[5, 3], [-1, -1], [0, 5], [5, -1]]], dtype=torch.int32)
    own, pools = torch.randn(3, width).to(dtype), torch.randn(4, 16 + 2 * width).to(dtype)
    job = Move(sizes, 1, 0, Part(dtype, width * dtype.itemsize, 16 * dtype.itemsize), 0)
    for ops, device in both(torch.device("cuda", 0)):
        mine, slots = own.to(device, copy=True), table.to(device)
        theirs = [pool.to(device, copy=True).view(torch.uint8) for pool in pools]
        lent = Lent([mine], [mine.data_ptr()], Blocks([one.data_ptr() for one in theirs], theirs))
        with at_once(device) as launches:
            add = getattr(ops, operation)
            add(launches, Stream.of_caller(device), NO_HANDSHAKE, job, slots, lent)
        results.append([mine.cpu(), torch.stack(theirs).cpu().view(dtype)])
    assert all(map(torch.equal, *results))
    assert not all(map(torch.equal, results[0], (own, pools)))
