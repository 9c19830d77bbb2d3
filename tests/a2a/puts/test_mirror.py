"""One process as a rank of several nodes."""

import time

import pytest
import torch

import overlap
from overlap.errors import ConfigError
from tests.cases import Case, build, forward, matches
from tests.ranks import new_runtime
from tests.runtime import test_capacity as capacity

CASES = {
    "plain": Case(tokens=(41,), experts=16, top_k=3),
    "router": Case(tokens=(9,), experts=16, picks="router"),
    "no tokens": Case(tokens=(0,), experts=16),
    "one node": Case(tokens=(30,), experts=16, picks=((15, 14), (-1, 13))),
    "fp8": Case(tokens=(20,), experts=16, hidden=128, intermediate=128, expert_dtype="fp8"),
    "growth": Case(tokens=(1500,), experts=16, hidden=128),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("ranks", "each"), [(4, 2), (8, 2), (4, 1)])
def test_it_matches(device, ranks, each, name):
    matches({"device": device}, CASES[name], mirror=ranks, ranks_per_node=each)


@capacity.on_hopper
@capacity.PRECISIONS
def test_a_graph_follows_new_routing(expert_dtype):
    capacity.replays_follow_the_routing({"mirror": 4, "ranks_per_node": 2}, expert_dtype)


@capacity.on_hopper
def test_a_step_never_waits_for_the_gpu():
    capacity.test_a_step_never_waits_for_the_gpu({"mirror": 4, "ranks_per_node": 2}, "bf16")


def test_each_link_counts_its_own_rows(device):
    """Of 4 nodes of 2, a token picks ranks 3 and 4: one is a relay, and the other behind one."""
    with new_runtime(device=device, mirror=8, ranks_per_node=2) as runtime:
        case = Case(tokens=(40,), experts=8, picks=((3, 4),), dtype=torch.float32)
        forward(case, build(case, runtime))
        row, picks = 64 * 4, 2 * 8
        assert runtime.counters.bytes_sent == {
            "node": 40 * (2 * row + picks),
            "network": 2 * 40 * 2 * row + 3 * 40 * picks,
        }


def test_the_network_is_no_faster_than_its_rate(device):
    with new_runtime(device=device, mirror=4, ranks_per_node=2) as runtime:
        case = Case(tokens=(400,), picks=((2, 3),), dtype=torch.float32)
        layer = build(case, runtime)
        forward(case, layer)
        runtime.configure(network_gb_s=1e-3)
        start = time.monotonic()
        forward(case, layer)
        runtime.check()
        assert time.monotonic() - start > 2 * 400 * 64 * 4 / 1e6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mirror": 6, "ranks_per_node": 4}, "ranks_per_node: must divide mirror, 6"),
        ({"mirror": 4, "network_gb_s": 50}, "network_gb_s: only a mirror's network"),
        ({"mirror": 4, "ranks_per_node": 2, "network": "nccl"}, "network: a mirror plays our"),
        (
            {"mirror": 4, "ranks_per_node": 2, "mirror_rank": 1},
            "mirror_rank: needs a mirror of one",
        ),
        ({"network": "kernels", "mover": "copy_engines"}, "mover: the copy engines would put"),
    ],
)
def test_what_does_not_go_together_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        overlap.Runtime(device="cpu", **settings)
