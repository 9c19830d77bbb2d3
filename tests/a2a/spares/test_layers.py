"""A layer with spare experts gives the plain layer's results, on ranks whose loads are level."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a import CopyExchange, CopyLowering
from overlap.a2a.spares import ops
from overlap.errors import ConfigError, ExchangeError, InputError, OverlapError
from overlap.experts import Weights
from overlap.runtime.automatic import Automatic
from overlap.runtime.sharding import local
from overlap.runtime.spec import spare_slots
from tests import cases
from tests.a2a.spares.common import GRANITE, copies_always_pay, hot, same_bits
from tests.cases import Case
from tests.integrations import loops, models
from tests.ranks import new_runtime, shared_runtime
from tests.runtime.test_failures import meet, warm_layer
from tests.runtime.test_races import races_on


def with_copies(function):
    """For a function that runs on each rank."""

    @functools.wraps(function)
    def run(settings, *arguments, **more):
        if settings["device"] == "cuda" and settings.get("transport", "peer") != "peer":
            with pytest.raises(ConfigError, match=r"spare_experts .* needs the peer transport"):
                new_runtime(**settings, spare_experts=2)
            return None
        with copies_always_pay():
            return function({"spare_experts": 2, **settings, **more}, *arguments)

    return run


@with_copies
def levelled(settings, *calls):
    """One layer through some calls, each twice. Returns this rank's picks in each."""
    runtime, picks = shared_runtime(**settings), []
    layer = cases.build(calls[0].on(runtime), runtime)
    for case in (case.on(runtime) for case in calls):
        first, before = cases.forward(case, layer)(), runtime.counters.picks_computed
        assert same_bits(first, cases.forward(case, layer)())
        picks.append(runtime.counters.picks_computed - before)
        cases.assert_matches(first, case, runtime)
    runtime.check()
    return picks


def assert_level(by_rank, most):
    for picks in zip(*by_rank, strict=True) if by_rank[0] is not None else ():
        assert 0 < max(picks) * len(picks) <= most * sum(picks), picks


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.quick(size=[2, 4])
def test_granites_routing_and_a_hot_expert_change_from_call_to_call(pools, device, size):
    case = Case(tokens=(128,) * size, hidden=32, intermediate=16, experts=32, top_k=8)
    calls = [replace(case, picks=tuple(map(tuple, GRANITE[n, :128].tolist()))) for n in (11, 3)]
    calls.append(replace(case, picks=((31, *[-1] * 7),)))
    assert_level(
        pools(size, device).run(levelled, {"device": device}, *calls, spare_experts=4), 1.05
    )
    if size == 8:
        pools(size, device).stop()  # no other test has so many ranks


@with_copies
def lent_in_backward(settings, case):
    """A level call between two that are not."""
    runtime, lent = shared_runtime(**settings), []
    layer = cases.build(case.on(runtime), runtime)
    for picks in (((0, 1),), ((0, 7), (1, 6)), ((7, 6),)):
        now = replace(case, picks=picks).on(runtime)
        backward = cases.forward(now, layer)
        with mock.patch("overlap.runtime.levelled.CopyExchange", wraps=CopyExchange) as lending:
            cases.assert_matches(backward(), now, runtime)
        lent.append(lending.called)
    runtime.check()
    return lent


@pytest.mark.parametrize("more", [{"bias": True}, {"expert_dtype": "fp8"}], ids=str)
def test_a_level_calls_backward_pass_moves_no_weights(pools, device, more):
    case = Case(tokens=(40, 24), hidden=128, intermediate=128, experts=8, **more)
    settings = {"device": device, "transport": "peer"}
    assert pools(2, device).run(lent_in_backward, settings, case) == [[True, False, True]] * 2


HOT = hot(Case(tokens=(40, 40), experts=8))
CASES = {
    "hot": HOT,
    "ragged": replace(HOT, tokens=(0, 137), bias=True),
    "no tokens": replace(HOT, tokens=(0, 0)),
    "odd sizes": replace(HOT, hidden=7, intermediate=3, bias=True, dtype=torch.float16),
    "the router's picks": Case(tokens=(9, 5), picks="router"),
    "one expert twice": replace(HOT, picks=((1, 1), (1, -1))),
    "more slots than experts": Case(experts=2, top_k=1, picks=((1,),)),
    "fp8": replace(HOT, hidden=128, intermediate=128, expert_dtype="fp8"),
    "autocast": replace(HOT, autocast=True, dtype=torch.bfloat16, views=True),
    "rows that are sent again": replace(HOT, tokens=(1100, 300), hidden=1024, intermediate=8),
}


@pytest.mark.quick(settings=["peer", "collective"])
def test_every_case_on_every_transport(on_ranks):
    for case in CASES.values():
        on_ranks(2, levelled, case)


@pytest.mark.parametrize(
    "more",
    [
        {"schedule": "serial"},
        {"chunks": "auto", "comm_sms": "auto"},
        {"mover": "copy_engines"},
        {"dispatch_dtype": "fp8"},
    ],
    ids=str,
)
def test_other_settings(pools, device, more):
    settings = {"device": device, "transport": "peer", **more}
    assert_level(pools(2, device).run(levelled, settings, HOT), 1.05)


@pytest.mark.quick(settings="peer")
def test_a_copy_stays_inside_its_node(on_ranks):
    picks = on_ranks(4, levelled, replace(HOT, tokens=(40,) * 4), ranks_per_node=2)
    assert_level(picks[:2], 1.05)
    assert picks[0] is None or picks[2][0] + picks[3][0] == 40


def test_a_capacity_that_only_level_loads_meet(pools, device):
    settings = {"device": device, "transport": "peer", "capacity_factor": 1.1}
    pools(2, device).run(levelled, settings, replace(HOT, picks=((0, 1),)))


@with_copies
def without_the_copies_gradients(settings):
    with new_runtime(**settings) as runtime, mock.patch.object(ops.SpareReference, "collect"):
        results = cases.forward(HOT.on(runtime), cases.build(HOT.on(runtime), runtime))()
        with pytest.raises(AssertionError) if runtime.rank == 0 else contextlib.nullcontext():
            cases.assert_matches(results, HOT.on(runtime), runtime)


def test_lost_gradients_would_be_seen(pools):
    pools(2, "cpu").run(without_the_copies_gradients, {"device": "cpu"})


@with_copies
def callers_weights(settings):
    """Transposed, with some tensors frozen, and added to gradients that are there already."""
    runtimes = shared_runtime(**settings), shared_runtime(**{**settings, "spare_experts": 0})
    case, device = replace(HOT, bias=True).on(runtimes[0]), runtimes[0].device
    x, ids, picked, grad = (part.to(device) for part in case.inputs(runtimes[0].rank))
    _, *whole = case.parameters(case.experts).values()
    for trained, turned in ((range(4), 0), ((1, 2), 1), ((0,), None), ((), None)):
        results = []
        for runtime in runtimes:
            tensors = [one.chunk(2)[runtime.rank].to(device, copy=True) for one in whole]
            if turned is not None:
                tensors[turned] = tensors[turned].mT.contiguous().mT
            tensors = [torch.nn.Parameter(one, n in trained) for n, one in enumerate(tensors)]
            biases = {"gate_up_bias": tensors[2], "down_bias": tensors[3]}
            rows = x.clone().requires_grad_()
            for _ in range(2):
                runtime.experts(rows, ids, picked, *tensors[:2], **biases).backward(grad)
            results.append([rows.grad, *(tensors[n].grad for n in trained)])
        for got, want in zip(*results, strict=True):
            assert (got - want).norm() < cases.TOLERANCE[case.dtype] * want.norm()


def test_the_callers_weights(pools, device):
    pools(2, device).run(callers_weights, {"device": device})


@with_copies
def like_the_loop(settings, *arguments):
    loops.like_the_loop(settings, loops.SIZES[:3], *arguments)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.quick(settings="peer")
def test_pairs_and_recomputation_give_a_plain_loops_bits(on_ranks, reentrant):
    on_ranks(2, like_the_loop, "none", reentrant)


@with_copies
def wrapped(settings, wrapper):
    results, picks = [], []
    for spare in (0, settings["spare_experts"]):
        runtime = shared_runtime(**{**settings, "spare_experts": spare})
        model, before = models.make(runtime, wrapper), runtime.counters.picks_computed
        optimizer = torch.optim.SGD(overlap.param_groups(model), lr=0.01)
        for step in range(2):
            parts = models.batch(runtime, step).chunk(2)
            overlap.forward_backward(model, functools.partial(loops.square, model), parts)
            optimizer.step()
        results.append([models.gradients(model), models.weights(model)])
        picks.append(runtime.counters.picks_computed - before)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    return picks


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_training_with_two_replicas_of_the_experts(pools, device, wrapper):
    picks = pools(4, device).run(wrapped, {"device": device}, wrapper, ep_size=2)
    assert any(plain != level for plain, level in picks)


@with_copies
def small_calls(settings):
    with new_runtime(**settings) as runtime:
        layer, pool = cases.build(HOT.on(runtime), runtime), runtime.transport.spares.pool
        with mock.patch.object(
            Automatic, "least_picks_of_a_copy", lambda _: sum(HOT.tokens[:2]) + 1
        ):
            cases.assert_matches(cases.forward(HOT.on(runtime), layer)(), HOT.on(runtime), runtime)
        assert pool.bytes == 0
        expert = sum(local(matrices)[0].nbytes for matrices in layer.experts.parameters())
        for one in (layer, cases.build(HOT.on(runtime), runtime)):
            cases.forward(HOT.on(runtime), one)()
            assert pool.bytes == 2 * 2 * expert
        assert f"spare_experts: 2 on each rank, whose slots take {pool.bytes / 2**20:.1f} MiB" in (
            overlap.describe(layer)
        )


def test_small_calls_take_no_slots_and_layers_share_them(pools, device):
    pools(2, device).run(small_calls, {"device": device})


@with_copies
def races(settings, fault=None):
    with new_runtime(**settings, chunks=2) as runtime:
        return races_on(runtime, fault=fault and mock.patch.object(CopyLowering, fault, early))


def early(lowering, plan):
    """`acquire`, but for its waits."""
    if lowering._sent is not None:
        with mock.patch.object(plan, "wait"), mock.patch.object(lowering._signals, "wait"):
            ACQUIRE(lowering, plan)


ACQUIRE = CopyLowering.acquire
UNEVEN = {"device": "cpu", "mirror": 4, "mirror_rank": 1, "transport": "peer"}


@pytest.mark.parametrize("more", [{}, {"schedule": "serial"}, {"mover": "copy_engines"}], ids=str)
def test_no_races(more):
    assert races(UNEVEN | more) == []


def test_a_missing_wait_for_the_weights_is_a_race():
    assert any("compute against send" in race for race in races(UNEVEN, "acquire"))


@pytest.mark.slow
def test_no_races_over_two_hops(pools):
    settings = {"device": "cpu", "transport": "peer", "ranks_per_node": 2}
    assert pools(4, "cpu").run(races, settings) == [[]] * 4


@with_copies
def bad_id(settings):
    """Expert 9 would be one of rank 1's, if it were taken for a physical id."""
    with new_runtime(**settings) as runtime:
        case = HOT.on(runtime)
        layer = cases.build(case, runtime)
        x, ids, weights, _ = (part.to(runtime.device) for part in case.inputs(runtime.rank))
        ids[3, 1] = 9 if runtime.rank == 1 else 0
        kind = OverlapError if "capacity_factor" in settings else InputError
        with pytest.raises(
            kind, match=r"expert id 9 on rank 1 is out of range: ids run from 0 to 7"
        ):
            layer.experts(x, ids, weights)
            runtime.check()
        if kind is InputError:
            cases.assert_matches(cases.forward(case, layer)(), case, runtime)


@pytest.mark.parametrize("more", [{}, {"capacity_factor": 2}], ids=str)
def test_a_bad_id_is_named_as_the_caller_wrote_it(on_ranks, more):
    on_ranks(2, bad_id, **more)


@with_copies
def frozen_on_one_rank(settings):
    with new_runtime(**settings) as runtime:
        layer = cases.build(HOT.on(runtime), runtime)
        layer.experts.down_proj.requires_grad_(runtime.rank == 0)
        with pytest.raises(ExchangeError, match="which tensors need a gradient"):
            cases.forward(HOT.on(runtime), layer)


def test_ranks_must_train_the_same_tensors(pools):
    pools(2, "cpu").run(frozen_on_one_rank, {"device": "cpu"})


@with_copies
def late_gradients(settings):
    """Rank 1 takes part in the rows' exchange, but its copies' gradients never come."""
    with new_runtime(**settings, timeout=2) as runtime:
        case, layer = warm_layer(runtime)
        optimizer = torch.optim.SGD(overlap.param_groups(layer), lr=1)
        before = [local(one).clone() for one in layer.parameters()]
        runtime.engine.programs.clear()
        with (
            mock.patch.object(CopyLowering, "publish")
            if runtime.rank
            else contextlib.nullcontext(),
            pytest.raises(ExchangeError, match=r"backward dispatch of layer 0 .* waits for rank 1"),
        ):
            layer(case.inputs(runtime.rank)[0].to(runtime.device)).sum().backward()
            optimizer.step()
        meet()
        assert all(map(torch.equal, before, map(local, layer.parameters())))


def test_gradients_that_never_come_leave_the_weights_untouched(pools, device):
    pools(2, device).run(late_gradients, {"device": device, "transport": "peer"})


def alone_on_their_nodes():
    with pytest.raises(ConfigError, match="spare_experts needs two hops across nodes, but each"):
        overlap.Runtime(device="cpu", spare_experts=1, ranks_per_node=1)


def test_what_cannot_be_levelled_is_refused(pools):
    pools(2, "cpu").run(alone_on_their_nodes)
    engine = shared_runtime(device="cpu", mirror=2, spare_experts=1).engine
    with pytest.raises(ConfigError, match="4096 experts and 2 slots are more than 4096"):
        spare_slots(engine, Weights(*torch.zeros(2, 2048, 1, 1)).kind())


def test_a_single_rank_and_an_even_mirror_make_no_copy(device):
    for more in ({}, {"mirror": 4, "transport": "peer"}):
        with copies_always_pay():
            cases.matches(
                {"device": device, "spare_experts": 2, **more}, replace(HOT, tokens=(40,))
            )


@with_copies
def replayed(settings):
    runtime = shared_runtime(**settings, capacity_factor=1.2)
    even = Case(tokens=(300, 300), experts=8).on(runtime)
    layer = cases.build(even, runtime)
    x, ids, weights, grad = (part.cuda() for part in even.inputs(runtime.rank))
    leaves = {"x": x.requires_grad_(), **dict(layer.experts.named_parameters("experts"))}

    def step():
        y = layer.experts(x, ids, weights)
        grads = map(local, torch.autograd.grad(y, list(leaves.values()), grad))
        return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = step()
    for picks in (((0, 1),), ((7, 5), (7, 2))):
        case = replace(even, picks=picks)
        ids.copy_(case.inputs(runtime.rank)[1])
        graph.replay()
        runtime.check()
        cases.assert_matches(results, replace(case, seed=even.seed), runtime)


@pytest.mark.gpu
def test_a_graph_plans_anew_in_each_replay(pools):
    pools(2, "cuda").run(replayed, {"device": "cuda"})
