"""`comm_sms: auto` and `chunks: auto`."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import overlap
from overlap import schedulers
from overlap.schedulers import costs
from tests import cases
from tests.cases import Case, matches
from tests.integrations.loops import SIZES, like_the_loop
from tests.ranks import shared_runtime

AUTO = {"comm_sms": "auto", "chunks": "auto"}
HEADLINE = costs.Layer(7168, 2048, 8, 8, 4, 14336, 14336, fp8=False)


def budget(layer, link, most=32):
    return costs.best_budget(layer, link, 8192, costs.CHUNKS, most)


def test_only_a_fast_link_and_little_maths_get_many_sms():
    light = HEADLINE._replace(intermediate=256, ranks=8)
    assert budget(HEADLINE, costs.PCIE) == budget(light, costs.PCIE) == 4
    assert budget(light, costs.NVLINK) == 12
    assert budget(light, costs.NVLINK._replace(sm=52e9)) == 8
    assert budget(light, costs.NVLINK, most=7) == 4


def test_a_second_hop_takes_more_chunks_to_keep_the_network_busy():
    layer = HEADLINE._replace(local_experts=4, ranks=64)
    links = (costs.NETWORK, costs.NETWORK._replace(nodes=8, onward_rate=160e9))
    assert [len(costs.best_shares(layer, one, 4096, costs.EVEN_CHUNKS)) for one in links] == [2, 4]


def test_a_second_hop_over_pcie_is_the_link_that_counts():
    layer = costs.Layer(2048, 768, 8, 8, 16, 4096, 4096, fp8=False)
    link = costs.NETWORK._replace(nodes=2, onward_rate=costs.PCIE.rate)
    shares = costs.best_shares(layer, link, 1024, costs.EVEN_CHUNKS)
    assert len(shares) > 1 and costs.overlap_pays(layer, link, 1024, shares)
    assert costs.one_turn(HEADLINE._replace(ranks=16), link)


@pytest.mark.parametrize(("transport", "rate"), [("host", costs.PCIE.rate), ("peer", 160e9)])
def test_auto_knows_the_link_inside_the_nodes(transport, rate):
    nodes = {"mirror": 8, "ranks_per_node": 4, "link_gb_s": 160, "transport": transport}
    with overlap.Runtime(device="cpu", **nodes) as runtime:
        link = runtime.engine.automatic._link
    assert (link.nodes, link.onward_rate) == (2, rate)


def pays(link, tokens):
    shares = costs.best_shares(HEADLINE, link, tokens, costs.CHUNKS)
    return costs.overlap_pays(HEADLINE, link, tokens, shares)


def test_small_calls_and_free_links_do_not_overlap():
    assert pays(costs.PCIE, 8192)
    assert not pays(costs.PCIE, 16) and not pays(costs.OWN_MEMORY, 8192)


def test_the_ends_are_short_where_the_maths_is_the_longer_part():
    first, *middle, last = costs.best_shares(HEADLINE, costs.NVLINK, 8192, (4,))
    assert 2 * first < min(middle) and last < max(middle)


@pytest.mark.parametrize("transport", ["host", "peer"])
def test_sixteen_tokens_run_as_serial_does(device, transport):
    with mock.patch.object(schedulers, "chunked", side_effect=AssertionError):
        matches({"device": device, "mirror": 4, "transport": transport, **AUTO}, Case(tokens=(16,)))


def test_a_budget_that_was_asked_for_is_used_whatever_the_size(device):
    with mock.patch.object(schedulers, "serial", side_effect=AssertionError):
        matches({"device": device, "mirror": 4, **AUTO, "comm_sms": 8}, Case(tokens=(16,)))


@pytest.mark.gpu
def test_the_first_call_settles_the_budget():
    with overlap.Runtime(mirror=4, mover="sms") as runtime:
        layer = overlap.MoE(7168, 2048, 8, 8, runtime, dtype=torch.bfloat16)
        for tokens in (16, 4096, 16):
            layer(torch.randn(tokens, 7168, device="cuda").bfloat16()).sum().backward()
        used = runtime.partition.sms_used()
        assert len(used["comm"]) == runtime.partition.comm_sms < 20
        assert not used["comm"] & used["compute"]


def ranks_that_choose_differently(settings, tokens, most, **more):
    """Here a rank wants a chunk for each ten tokens, and runs alone with one."""
    runtime = shared_runtime(**settings, **AUTO, **more)
    case = Case(tokens=tokens, experts=8).on(runtime)
    runtime.engine.programs.clear()
    with (
        mock.patch.object(costs, "best_shares", lambda *call: (1,) * max(1, call[2] // 10)),
        mock.patch.object(costs, "best_budget", return_value=4),
        mock.patch.object(costs, "overlap_pays", lambda *call: call[2] >= 20),
        mock.patch.object(schedulers, "chunked", wraps=schedulers.chunked) as chunked,
    ):
        cases.assert_matches(cases.forward(case, cases.build(case, runtime))(), case, runtime)
    assert [call.args[0] for call in chunked.call_args_list] == [most] * 2 * (most > 1)


@pytest.mark.parametrize(("tokens", "most"), [((3, 45), 4), ((21, 0), 2), ((5, 7), 1)])
def test_a_call_gets_the_most_chunks_that_any_rank_wants(on_ranks, tokens, most):
    on_ranks(2, ranks_that_choose_differently, tokens, most)


def test_the_same_with_a_capacity(on_ranks):
    on_ranks(2, with_a_capacity)


def with_a_capacity(settings):
    ranks_that_choose_differently(settings, (3, 25), 2, capacity_factor=2)


@pytest.mark.quick(settings="peer")
def test_the_same_over_two_hops(on_ranks):
    on_ranks(4, over_two_hops)


def over_two_hops(settings):
    ranks_that_choose_differently(settings, (3, 0, 9, 25), 2, ranks_per_node=2)


def test_paired_microbatches_and_recomputation(device):
    like_the_loop({"device": device, "mirror": 2, **AUTO}, SIZES[:3])
    layer = overlap.MoE(64, 32, 4, 2, shared_runtime(device=device, mirror=2, **AUTO))
    x = torch.randn(3, 9, 64, device=device)
    losses = overlap.forward_backward(
        layer, lambda x: checkpoint(layer, x, use_reentrant=False).sum(), x
    )
    torch.testing.assert_close(torch.stack(losses), layer(x).sum((1, 2)))
