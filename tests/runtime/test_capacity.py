"""A fixed capacity: the same results with no wait for the GPU, and steps in CUDA graphs."""

import time
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a.counts import capacity_of
from overlap.errors import ConfigError, ExchangeError, InputError, OverlapError
from overlap.runtime.sharding import local
from tests import cases
from tests.cases import Case, matches
from tests.integrations.loops import SIZES, like_the_loop
from tests.ranks import new_runtime, shared_runtime

CASES = {
    "plain": Case(),
    "ragged": Case(tokens=(0, 37), bias=True),
    "no tokens": Case(tokens=(0, 0)),
    "every token picks the same": Case(picks=((2, 3),)),
    "missing picks": Case(picks=((-1, -1), (2, -1), (1, 1))),
    "fp8": Case(hidden=128, intermediate=128, expert_dtype="fp8"),
    "several pieces": Case(tokens=(1100, 300), hidden=2048, intermediate=8),
}


@pytest.mark.parametrize(
    ("factor", "tokens", "top_k", "picks"),
    [
        (1.1, [10, 10], 1, 11),
        (1.5, [8, 0, 7, 1], 2, 12),
        (1.25, [8192] * 8, 8, 81920),
        (99, [8192] * 8, 2, 131072),
    ],
)
def test_worked_capacities(factor, tokens, top_k, picks):
    assert capacity_of(factor, tokens, top_k) == picks


@pytest.mark.parametrize(("tokens", "picks"), [(1, 64), (100, 4096), (8192, 81920)])
def test_a_least_capacity_is_no_more_than_the_calls_picks(tokens, picks):
    assert capacity_of(1.25, [tokens] * 8, 8, 4096) == picks


def decodes(settings):
    """All picks go to rank 0."""
    runtime = shared_runtime(**settings, capacity_factor=1.5)
    case = Case(tokens=(1, 1), hidden=256, picks=((0, 1),)).on(runtime)
    x, ids, weights, _ = (part.to(runtime.device) for part in case.inputs(runtime.rank))
    roomy = shared_runtime(**settings)
    with torch.no_grad():
        got, want = (cases.build(case, one).experts(x, ids, weights) for one in (runtime, roomy))
    runtime.check()
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("captured", [False, True])
def test_a_captured_call_without_gradients_fits_the_buffers_of_one_with_them(captured):
    """Or they would have to grow in the graph. A CPU must get past the first look for a capture."""
    with new_runtime(device="cpu", mirror=8, transport="host", capacity_factor=1.5) as runtime:
        experts, x = overlap.MoE(2048, 8, 16, 2, runtime).experts, torch.zeros(256, 2048)
        picks = torch.arange(512).view(-1, 2) % 16, x[:, :2]
        experts(x, *picks).sum().backward()
        with (
            mock.patch("overlap.a2a.buffers.refuse_growth_in_a_graph") as grows,
            mock.patch("overlap.runtime.passes.capturing", side_effect=[False, captured]),
            torch.no_grad(),
        ):
            experts(x, *picks)
    assert grows.called != captured


def test_decoding_does_not_exceed_a_capacity(on_ranks):
    on_ranks(2, decodes)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick(settings="host")
def test_two_ranks_match(on_ranks, name):
    on_ranks(2, matches, CASES[name], capacity_factor=2)


@pytest.mark.parametrize("more", [{}, {"mirror": 4}, {"mirror": 2, "transport": "peer"}], ids=str)
def test_one_process_matches(device, more):
    matches({"device": device, "capacity_factor": 1, **more}, Case(tokens=(37,)))


@pytest.mark.quick(settings="peer")
def test_paired_microbatches(on_ranks):
    on_ranks(2, paired)


def paired(settings):
    like_the_loop({**settings, "capacity_factor": 2}, SIZES[:3])


def met_and_exceeded(settings, tokens, to_rank_0, message):
    """Each token has one pick. The first `to_rank_0` of each rank's go to rank 0."""
    with new_runtime(**settings, capacity_factor=1.5, timeout=60) as runtime:
        picks = tuple((0 if n < to_rank_0 else 3,) for n in range(tokens))
        case = Case(tokens=(tokens,) * 2, hidden=256, top_k=1, picks=picks).on(runtime)
        layer = cases.build(case, runtime)
        cases.assert_matches(cases.forward(case, layer)(), case, runtime)

        x, ids, weights, _ = (part.to(runtime.device) for part in case.inputs(runtime.rank))
        ids[to_rank_0] = 0 if runtime.rank == 1 else 3
        before = local(layer.experts.down_proj).clone()
        with pytest.raises(ExchangeError, match=message):
            layer.experts(x, ids, weights).sum().backward()
            torch.optim.SGD(overlap.param_groups(layer), lr=1).step()
        assert torch.equal(local(layer.experts.down_proj), before)


def test_a_capacity_that_is_met_and_then_exceeded_by_one_row(on_ranks):
    on_ranks(2, met_and_exceeded, 8, 6, "rank 0 get 13 picks, but capacity_factor holds 12")


def test_tokens_that_pick_one_rank_may_lie_together(on_ranks):
    picks = ((0,),) * 2000 + ((3,),) * 2000
    case = Case(tokens=(4000, 4000), hidden=256, top_k=1, picks=picks)
    on_ranks(2, matches, case, capacity_factor=1)


@pytest.mark.parametrize("mirror", [None, 2])
def test_a_bad_id_is_found_without_a_wait(device, mirror):
    with new_runtime(device=device, mirror=mirror, capacity_factor=1) as runtime:
        case = Case(tokens=(5,), picks=((0, 1), (2, 77))).on(runtime)
        with pytest.raises(OverlapError, match="expert id 77 on rank 0"):
            cases.forward(case, cases.build(case, runtime))
            runtime.check()


def test_a_bad_id_in_a_call_of_no_layer_names_that_call(device):
    with new_runtime(device=device, capacity_factor=1) as runtime:
        x, weights = torch.ones(4, 8, device=device), torch.ones(2, 8, 8, device=device)
        with pytest.raises(OverlapError, match=r"in runtime\.experts, expert id 9"):
            runtime.experts(x, 9 * x[:, :1].long(), x[:, :1], weights.repeat(1, 2, 1), weights)
            runtime.check()


def different_replays():
    """As in a graph, no host compares headers or sizes."""
    with overlap.Runtime(device="cpu", transport="peer", capacity_factor=2, timeout=60) as runtime:
        case, meeting = Case().on(runtime), runtime.transport.meeting
        layer = cases.build(case, runtime)
        cases.forward(case, layer)()
        meeting.gather = lambda header, numbers: [list(numbers)] * 2
        meeting.posted += 1 + runtime.rank  # each has captured another call
        with pytest.raises(ExchangeError, match=r"out of step: .* replay the same graphs"):
            cases.forward(case, layer)
            runtime.check()  # under a capacity, a call does not wait for what the device finds


def test_ranks_that_replay_different_graphs(pools):
    pools(2, "cpu").run(different_replays)


def test_bad_settings_are_named():
    with pytest.raises(ConfigError, match="capacity_factor: must be greater than or equal to 1"):
        overlap.Runtime(capacity_factor=0.5)


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


ONE_PROCESS = pytest.mark.parametrize(
    "more", [{}, {"mirror": 4}, {"mirror": 4, "transport": "peer"}], ids=str
)
PRECISIONS = pytest.mark.parametrize("expert_dtype", ["bf16", "fp8"])


@on_hopper
@ONE_PROCESS
@PRECISIONS
def test_a_step_never_waits_for_the_gpu(more, expert_dtype):
    runtime = shared_runtime(capacity_factor=1.5, **more)
    layer = overlap.MoE(
        256, 128, 8, 2, runtime, shared_experts=1, expert_dtype=expert_dtype, dtype=torch.bfloat16
    )
    x = torch.randn(300, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):
        layer(x).sum().backward()
    torch.cuda._sleep(2_000_000_000)
    asleep = torch.cuda.current_stream().record_event()
    try:
        torch.cuda.set_sync_debug_mode("error")
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not asleep.query()  # which also shows the waits that PyTorch does not see
    runtime.check()


class Captured:
    """A case's step in a graph."""

    def __init__(self, case, runtime):
        self.case, self.runtime, self.layer = case, runtime, cases.build(case, runtime)
        self.inputs = [part.to(runtime.device) for part in case.inputs(runtime.rank)]
        x, ids, weights, grad = self.inputs
        experts = self.layer.experts
        leaves = {"x": x, "weights": weights, **dict(experts.named_parameters("experts"))}

        def step():
            y = experts(x.requires_grad_(), ids, weights.requires_grad_())
            grads = map(local, torch.autograd.grad(y, list(leaves.values()), grad))
            return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}

        step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.results = step()

    def replay(self, case):
        with torch.no_grad():
            for part, value in zip(self.inputs, case.inputs(self.runtime.rank), strict=True):
                part.copy_(value)
        self.graph.replay()
        self.runtime.check()
        cases.assert_matches(self.results, case, self.runtime)


def replays_follow_the_routing(settings, expert_dtype="bf16"):
    with overlap.Runtime(**{"chunks": 2, **settings}, capacity_factor=2, timeout=60) as runtime:
        even = Case(tokens=(128, 100), hidden=128, intermediate=128, expert_dtype=expert_dtype)
        even = replace(even, picks=((0, 2), (1, 3))).on(runtime)
        captured = Captured(even, runtime)
        captured.replay(replace(even, picks=((2, 3),)))
        larger = replace(even, tokens=(5000, 4000), picks=None)  # for which the buffers grow
        cases.assert_matches(cases.forward(larger, captured.layer)(), larger, runtime)
        for picks in (((0, -1), (1, 0)), None, even.picks):
            captured.replay(replace(even, picks=picks))
        before = captured.results["y"].clone()
        local(captured.layer.experts.down_proj).detach().mul_(2)
        captured.graph.replay()
        assert torch.equal(captured.results["y"], 2 * before)
        used = runtime.partition.sms_used()
        assert not used["comm"] & used["compute"]
        assert used["comm"] or runtime.transport.ranks == 1


@on_hopper
@ONE_PROCESS
@PRECISIONS
def test_a_graph_follows_new_routing_and_new_weights(more, expert_dtype):
    replays_follow_the_routing(more, expert_dtype)


@on_hopper
@pytest.mark.parametrize("transport", ["peer", "host"])
def test_graphs_on_two_ranks(pools, transport):
    pools(2, "cuda").run(replays_follow_the_routing, {"transport": transport})


def a_replay_overflows():
    with new_runtime(transport="peer", capacity_factor=1.5, timeout=60) as runtime:
        even = Case(picks=((0, 2),)).on(runtime)
        captured = Captured(even, runtime)
        with pytest.raises(ExchangeError, match=r"rank 1 get 32 picks, but .* holds 24"):
            captured.replay(replace(even, picks=((2, 3),)))
        assert captured.results["y"].isnan().all()


def a_rank_does_not_replay():
    with overlap.Runtime(transport="peer", capacity_factor=2, timeout=15) as runtime:
        captured = Captured(Case().on(runtime), runtime)
        if runtime.rank == 0:
            with pytest.raises(ExchangeError, match="rank 1"):
                captured.replay(captured.case)
        while runtime.transport.health.failure is None:
            time.sleep(0.1)


def ranks_replay_different_graphs():
    with overlap.Runtime(transport="peer", capacity_factor=2, timeout=60) as runtime:
        graphs = [Captured(Case().on(runtime), runtime) for _ in range(2)]
        with pytest.raises(ExchangeError, match="replay the same graphs"):
            graphs[runtime.rank].replay(graphs[0].case)


def one_group_overflows():
    with new_runtime(transport="peer", ep_size=2, capacity_factor=1.5, timeout=60) as runtime:
        even = Case(tokens=(8,) * 4, picks=((0, 2),)).on(runtime)
        captured = Captured(even, runtime)
        dense = torch.nn.Parameter(torch.zeros_like(captured.results["x"]))
        dense.grad, optimizer = captured.results["x"], torch.optim.SGD([dense], lr=0)
        for overflows in (False, True):
            captured.inputs[1][:, 0] = 3 if overflows and runtime.rank < 2 else 0
            with pytest.raises(ExchangeError, match="holds 24") if overflows else nullcontext():
                captured.graph.replay()
                torch.distributed.all_reduce(dense.grad)
                optimizer.step()
        assert dense.isfinite().all()


@on_hopper
def test_an_overflow_stops_every_groups_optimizer_whatever_it_holds(pools):
    pools(4, "cuda").run(one_group_overflows)


@on_hopper
def test_replays_count_for_the_routers_bias():
    with overlap.Runtime(mirror=2, capacity_factor=1) as runtime:
        layer = overlap.MoE(64, 32, 8, 2, runtime, bias_step=1.0, dtype=torch.bfloat16)
        x, graph = torch.randn(50, 64, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0)
        layer(x).sum().backward()
        with torch.cuda.graph(graph):
            layer(x).sum().backward()
        for replays in (1, 3):
            optimizer.step()
            for _ in range(replays):
                graph.replay()
            assert layer.router.load.sum() == 100 * replays


@on_hopper
@pytest.mark.parametrize(
    "failure", [a_replay_overflows, a_rank_does_not_replay, ranks_replay_different_graphs]
)
def test_a_replay_can_fail(pools, failure):
    pools(2, "cuda").run(failure)


@on_hopper
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured_says_so():
    with pytest.raises(InputError, match="needs capacity_factor"):
        Captured(Case().on(shared_runtime(mirror=2)), shared_runtime(mirror=2))
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(OverlapError, match="outside a CUDA graph"), torch.cuda.graph(graph):
        shared_runtime(mirror=2).check()
