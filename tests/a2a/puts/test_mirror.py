"""One process as a rank of several nodes."""

import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a.puts.windows import Area
from overlap.cuda import Stream
from overlap.errors import ConfigError
from tests.cases import Case, build, forward, matches
from tests.driver_stub import stubbed_driver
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
        ({"mirror": 4, "ranks_per_node": 2, "mover": "copy_engines"}, "across nodes network: nccl"),
    ],
)
def test_what_does_not_go_together_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        overlap.Runtime(device="cpu", **settings)


@pytest.mark.parametrize("each", [2, 1])
def test_the_kernels_get_slots_in_the_window(each):
    """On the GPU's code path. A chunk's slots hold 50 rows, and a row has 512 bytes."""
    settings = {"mirror": 4, "ranks_per_node": each, "chunks": 2, "capacity_factor": 4}
    with (
        stubbed_driver() as stub,
        mock.patch.multiple(Stream, use=nullcontext, record=mock.DEFAULT, wait=mock.DEFAULT),
        new_runtime(device="cpu", **settings) as runtime,
    ):
        layer = overlap.MoE(256, 128, 8, 2, runtime, dtype=torch.bfloat16)
        layer(torch.zeros(99, 256, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
        areas, nodes = runtime.transport.outer.windows.reserve(0, len(Area), 0), 4 // each
    rows = [args for name, _, args in stub.log if name == "dispatch" and args.row_bytes == 512]
    (packing, forwarding), base = rows[2:4], areas.window.bytes.data_ptr()
    relayed, own = base + areas.start(Area.RELAYED), 0 if each == 1 else nodes - 1
    assert (packing.first_token, packing.end_token) == (49, 99)
    assert packing.to_x[0] == relayed + (nodes + own) * 50 * 512
    assert packing.to_x[1] == base + (nodes + 1) * 50 * 512
    assert (forwarding.x, forwarding.first_token, forwarding.own) == (relayed, nodes * 50, -1)
    sums = [args.x for name, _, args in stub.log if name == "combine"]
    assert sums[::2] == [base + areas.start(Area.SUMS)] * 4
