"""Layers whose rows cross between nodes by puts: right, and with the bits that NCCL gives."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.errors import ConfigError, ExchangeError, InputError, OverlapError
from overlap.runtime.sharding import local
from tests import test_combinations as combinations
from tests.a2a import test_two_hops as two_hops
from tests.a2a.puts.loopback import loading_kernels
from tests.a2a.spares.common import copies_always_pay
from tests.cases import Case, assert_matches, build, forward, matches
from tests.ranks import new_runtime, shared_runtime

CASES = two_hops.CASES | {
    "fp8": Case(tokens=(40, 0, 8, 21), hidden=128, intermediate=128, expert_dtype="fp8"),
    "float64": Case(tokens=(9, 3, 0, 5), dtype=torch.float64),
}
PLAIN = CASES["plain"]


def over_nccl(settings):
    """A rank that is alone on its node then makes one hop."""
    alone = settings["ranks_per_node"] == 1
    return settings | {"network": "nccl"} | ({"transport": "auto"} if alone else {})


def same_bits(settings, cases):
    ours, theirs = shared_runtime(**settings), shared_runtime(**over_nccl(settings))
    for case in cases:
        if case.dtype is torch.float64 and ours.device.type == "cuda":
            continue
        case = case.on(ours)
        want, layer = forward(case, build(case, theirs))(), build(case, ours)
        with loading_kernels():
            first = forward(case, layer)()
        for got in (first, forward(case, layer)()):
            ours.check()
            assert [name for name in want if not torch.equal(got[name], want[name])] == [], case
        if case.dtype is not torch.float64:  # the routing weights are float32
            assert_matches(first, case, ours)


@pytest.mark.parametrize("transport", ["peer", "host", "collective"])
@pytest.mark.quick(transport="peer")
def test_results_have_the_bits_of_nccls(on_nodes, transport):
    on_nodes(same_bits, list(CASES.values()), transport=transport)


@pytest.mark.parametrize("more", [{"schedule": "serial"}, {"dispatch_dtype": "fp8"}], ids=str)
def test_so_they_have_with_other_settings(on_nodes, more):
    on_nodes(same_bits, [replace(PLAIN, hidden=128)], **more)


def trained(settings):
    """Two steps of three paired micro-batches."""
    runtime = shared_runtime(**settings)
    batches = [replace(PLAIN.on(runtime), seed=seed) for seed in range(3)]
    batches[1] = replace(batches[1], tokens=(0, 5, 70, 1))
    model, pairs = combinations.Model(batches[0], runtime), runtime.engine.interleaver.pairs_run
    optimizer = torch.optim.SGD(overlap.param_groups(model), lr=0.1)
    with loading_kernels():
        combinations.run(model, runtime, batches)
        optimizer.step()
    results = combinations.run(model, runtime, batches)
    assert runtime.engine.interleaver.pairs_run > pairs
    grads = [local(p.grad) for p in model.parameters()]
    return [*sum(results, ()), *grads]


def trains_alike(settings):
    assert all(map(torch.equal, trained(settings), trained(over_nccl(settings))))


def test_paired_training_has_the_bits_of_nccls(on_nodes):
    on_nodes(trains_alike)


def layer_matches(settings, case):
    with loading_kernels(), copies_always_pay():
        matches(settings, case)


@pytest.mark.parametrize(
    "more",
    [
        {"capacity_factor": 4},
        {"capacity_factor": 4, "transport": "collective"},
        {"spare_experts": 1},
        {"chunks": "auto", "comm_sms": "auto"},
    ],
    ids=str,
)
def test_other_features_work_across_nodes(on_nodes, more):
    on_nodes(layer_matches, CASES["all to one rank"], **more)


def dealt_in_turn(settings):
    with loading_kernels():
        return two_hops.on_nodes(settings, [0, 1, 0, 1])[1]


def test_ranks_that_were_dealt_to_the_nodes_in_turn(four_ranks, device):
    carrier = "a reference of our kernels' puts, over gloo," if device == "cpu" else "device API,"
    for reason in four_ranks.run(dealt_in_turn, {"device": device, "network": "kernels"}):
        assert f"{carrier} between 2 nodes" in reason


def rounds_of_any_size(settings, rounds):
    """Rows are whole numbers, and each rank adds its own, so sums are exact."""
    runtime, sizes = shared_runtime(**settings), random.Random(0)
    torch.manual_seed(runtime.rank)

    def one_round(tokens, hidden):
        x = torch.randint(2**16, (tokens, hidden), device=runtime.device).float().requires_grad_()
        ids = torch.rand(tokens, 4, device=runtime.device).topk(2).indices
        got = runtime.dispatch(x, ids, torch.ones_like(ids, dtype=torch.float32), num_experts=4)
        y = runtime.combine(got.x + runtime.rank, got)
        (grad,) = torch.autograd.grad(y, x, x.detach())
        assert torch.equal(y, 2 * x + ids.sum(1, keepdim=True)) and torch.equal(grad, 2 * x)

    shapes = [(tokens, hidden) for tokens in (3000, 300, 40, 1, 0) for hidden in (7, 64)]
    with loading_kernels():
        for shape in shapes * (runtime.device.type == "cuda"):
            one_round(*shape)
    for _ in range(rounds):
        most, hidden = sizes.choice(shapes[2:] * 5 + shapes)
        one_round([sizes.randint(most // 2, most) for _ in range(4)][runtime.rank], hidden)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("rounds", [10, pytest.param(2000, marks=pytest.mark.slow)])
def test_rounds_of_changing_sizes_give_no_wrong_row(on_nodes, rounds):
    on_nodes(rounds_of_any_size, rounds)


def counted(settings):
    runtime = shared_runtime(**settings)
    case, each = PLAIN.on(runtime), settings["ranks_per_node"]
    nodes_picked = [case.inputs(rank)[1] // (2 * each) for rank in range(4)]
    node, rail = runtime.rank // each, range(runtime.rank % each, 4, each)
    others = [rank for rank in rail if rank != runtime.rank]
    out = sum(int((nodes_picked[runtime.rank] == rank // each).any(1).sum()) for rank in others)
    back = sum(int((nodes_picked[rank] == node).any(1).sum()) for rank in others)
    before = runtime.counters.bytes_sent["network"]
    with loading_kernels():
        forward(case, build(case, runtime))
    picks = len(others) * max(case.tokens) * 8 * case.top_k
    sent = runtime.counters.bytes_sent["network"] - before
    assert sent == (out + back) * case.hidden * case.dtype.itemsize + picks


def test_the_counters_have_the_rows_and_whole_slots_of_picks(on_nodes):
    on_nodes(counted)


def bad_id(settings):
    runtime = shared_runtime(**settings)
    case = Case(tokens=(4,) * 4, picks=((0, 4 if runtime.rank == 3 else 1),)).on(runtime)
    with loading_kernels():
        with pytest.raises(InputError, match="expert id 4 on rank 3"):
            forward(case, build(case, runtime))
        matches(settings, PLAIN)


def test_a_bad_id_reaches_every_node_and_the_runtime_goes_on(on_nodes):
    on_nodes(bad_id)


def fails_on_the_device(settings, picks, message):
    with loading_kernels(), new_runtime(**settings, capacity_factor=2, timeout=60) as runtime:
        fits = Case(tokens=(9, 1, 3, 3), top_k=1, picks=((0,), (1,), (2,))).on(runtime)
        layer = build(fits, runtime)
        assert_matches(forward(fits, layer)(), fits, runtime)
        runtime.check()
        runtime.engine.group.gather(None, "go on")
        with pytest.raises(ExchangeError, match=message):
            forward(replace(fits, picks=picks[runtime.rank]), layer)()
            runtime.check()
        dist.all_reduce(torch.zeros(1))


@pytest.mark.parametrize(
    ("picks", "message"),
    [
        ([((3,),), *[((0,),)] * 3], "rank 3 get 9 picks, but capacity_factor holds 8"),
        ([*[((-1,),)] * 3, ((77,),)], "expert id 77 on rank 3 is out of range"),
    ],
    ids=["full", "bad id"],
)
def test_under_a_capacity_a_fault_fails_every_node(on_nodes, picks, message):
    on_nodes(fails_on_the_device, picks, message)


def at_different_calls(settings):
    """As in graphs, no host compares the headers of different nodes."""
    with loading_kernels(), new_runtime(**settings, capacity_factor=4, timeout=60) as runtime:
        case = Case(tokens=(8,) * 4).on(runtime)
        layer = build(case, runtime)
        forward(case, layer)()
        runtime.engine.calls += runtime.rank // 2
        with (
            mock.patch.object(runtime.transport.outer._meeting, "_hosts", None),
            pytest.raises(OverlapError, match=r"out of step: .* replay the same graphs"),
        ):
            forward(case, layer)
            runtime.check()
        dist.all_reduce(torch.zeros(1))


def test_nodes_that_replay_different_graphs(on_nodes):
    on_nodes(at_different_calls)


def uneven_nodes():
    with pytest.raises(ConfigError, match=r"network kernels cannot work here: .* uneven"):
        overlap.Runtime(device="cpu", network="kernels", ranks_per_node=3)


def test_uneven_nodes_are_refused(pools):
    pools(4, "cpu").run(uneven_nodes)


def test_on_one_node_the_setting_changes_nothing():
    with overlap.Runtime(device="cpu", network="kernels", mirror=2, mover="copy_engines") as one:
        assert (one.transport.name, one.transport.link.mover) == ("host", "copy_engines")
