"""Ranks on several nodes."""

import json
import os
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import overlap
from overlap.errors import ConfigError, InputError
from overlap.runtime import spec
from tests.cases import Case, assert_matches, build, forward, matches
from tests.ranks import new_runtime, shared_runtime

CASES = {
    "plain": Case(tokens=(40, 33, 8, 21), experts=8, top_k=3),
    "router": Case(tokens=(9,) * 4, experts=8, picks="router"),
    "an idle node": Case(tokens=(0, 0, 7, 1), picks=((2, 3), (3, -1))),
    "all to one rank": Case(tokens=(5, 0, 9, 3), experts=8, picks=((0, 1), (1, 1), (-1, -1))),
    "no tokens": Case(tokens=(0,) * 4),
    "growth": Case(tokens=(5, 3000, 3, 2500), hidden=128, top_k=4),
    "odd width": Case(tokens=(6,) * 4, hidden=7),
}


@pytest.mark.parametrize("name", CASES)
def test_two_nodes_of_two_match(on_ranks, name):
    on_ranks(4, matches, CASES[name], ranks_per_node=2)


def rows_kept(settings):
    """How many rows of `x` a forward pass saves, and how many tokens have a pick on this rank."""
    runtime, sizes = shared_runtime(**settings, ranks_per_node=2), []
    case = Case(tokens=(900,) * 4, hidden=72, experts=8).on(runtime)
    layer = build(case, runtime)

    def note(tensor):
        sizes.append(tensor.untyped_storage().nbytes() // (case.hidden * tensor.itemsize))
        return tensor.detach()

    with (
        mock.patch.object(spec, "SMALL_CALL_BYTES", 0),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
    ):
        forward(case, layer)()
    ids = torch.cat([case.inputs(rank)[1] for rank in range(4)])
    return sum(sizes[:2]), int((ids // 2 == runtime.rank).any(1).sum())


@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_a_relay_keeps_only_its_own_experts_rows(pools, transport):
    for kept, needed in pools(4, "cpu").run(rows_kept, {"device": "cpu", "transport": transport}):
        assert needed <= kept < 1.15 * needed


def test_the_serial_schedule_matches(on_ranks):
    on_ranks(4, matches, CASES["plain"], ranks_per_node=2, schedule="serial")


@pytest.mark.parametrize(
    ("kind", "size", "each"),
    [
        pytest.param("cuda", 8, 4, marks=pytest.mark.gpu),
        pytest.param("cpu", 8, 4, marks=pytest.mark.slow),
        pytest.param("cpu", 6, 2, marks=pytest.mark.slow),
    ],
)
def test_larger_jobs_match(pools, kind, size, each):
    case = Case(tokens=tuple(range(30, 30 + size)), experts=2 * size, top_k=5)
    settings = {"device": kind, "transport": "peer", "ranks_per_node": each}
    pools(size, kind).run(matches, settings, case)
    pools(size, kind).stop()


def on_nodes(settings, nodes, expert_groups=None):
    """Runs a layer as if an agent had started the ranks of each node."""
    mesh = expert_groups and DeviceMesh(
        settings["device"], expert_groups, mesh_dim_names=("dp", "ep")
    )
    with (
        mock.patch.dict(os.environ, GROUP_RANK=str(nodes[dist.get_rank()])),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        runtime = new_runtime(**settings, mesh=mesh)
    with runtime:
        case = CASES["plain"].on(runtime)
        assert_matches(forward(case, build(case, runtime))(), case, runtime)
        said = [str(warning.message) for warning in caught if "hop" in str(warning.message)]
        return runtime.transport.name, runtime.transport.reason, said


def test_ranks_that_were_dealt_to_the_nodes_in_turn(on_ranks, settings):
    for name, reason, _ in on_ranks(4, on_nodes, [0, 1, 0, 1]):
        assert name == f"two-hop {settings['transport']}" and "between 2 nodes" in reason


@pytest.mark.parametrize(
    ("nodes", "groups", "reason"),
    [
        ([0, 1, 1, 1], None, "one hop, since the nodes are uneven, with 1, 3 ranks"),
        ([0, 1, 2, 3], None, "one hop, since each rank is alone on its node"),
        ([0, 0, 1, 1], [[0, 2], [1, 3]], "one hop, since each rank is alone on its node"),
    ],
)
def test_one_hop_says_why(pools, device, nodes, groups, reason):
    results = pools(4, device).run(on_nodes, {"device": device}, nodes, groups)
    assert [result[:2] for result in results] == [("collective", reason)] * 4
    assert len(results[0][2]) == ("uneven" in reason)


def test_expert_groups_that_each_have_a_node(on_ranks, settings):
    results = on_ranks(4, on_nodes, [0, 1, 0, 1], [[0, 2], [1, 3]])
    assert {result[0] for result in results} == {settings["transport"]}


def shared_memory_across_nodes():
    with pytest.raises(ConfigError, match=r"transport peer cannot work here: .* uneven"):
        overlap.Runtime(device="cpu", transport="peer", ranks_per_node=3)


def test_a_transport_that_cannot_work_is_refused(pools):
    pools(4, "cpu").run(shared_memory_across_nodes)


def crossings(settings):
    """By the counters and by what the library was handed, beside a count of the picks."""
    runtime = shared_runtime(**settings, ranks_per_node=2)
    case = CASES["plain"].on(runtime)
    layer, counters, node = build(case, runtime), runtime.counters, runtime.rank // 2
    nodes_picked = [case.inputs(rank)[1] // 4 for rank in range(4)]
    out = int((nodes_picked[runtime.rank] != node).any(1).sum())
    back = int((nodes_picked[runtime.rank ^ 2] == node).any(1).sum())
    assert out < (nodes_picked[runtime.rank] != node).sum()

    handed, all_to_all = [], dist.all_to_all_single

    def spy(received, sent, *sizes, group, **options):
        across = {rank // 2 for rank in dist.get_process_group_ranks(group)} != {node}
        if across and sent.dtype != torch.int64:  # not the counts
            handed.append(sent.nbytes)
        return all_to_all(received, sent, *sizes, group=group, **options)

    def network_bytes():
        totals = counters.bytes_sent["network"], counters.bytes_received["network"], sum(handed)
        return torch.tensor(totals)

    row, picks = case.hidden * case.dtype.itemsize, case.top_k * 4
    with mock.patch.object(dist, "all_to_all_single", spy):
        start = network_bytes()
        backward = forward(case, layer)
        middle = network_bytes()
        backward()
    # Forward, ids and weights go out with a token. Backward, the weights' gradients come back.
    for moved, there, home in (
        (middle - start, row + 2 * picks, row),
        (network_bytes() - middle, row, row + picks),
    ):
        sent, received = out * there + back * home, back * there + out * home
        assert moved.tolist() == [sent, received, sent]


def test_a_token_crosses_once_to_each_remote_node_and_once_back(on_ranks):
    on_ranks(4, crossings)


def bad_id(settings):
    runtime = shared_runtime(**settings, ranks_per_node=2)
    case = Case(tokens=(4,) * 4, picks=((0, 4 if runtime.rank == 3 else 1),)).on(runtime)
    with pytest.raises(InputError, match="expert id 4 on rank 3"):
        forward(case, build(case, runtime))
    matches(settings, CASES["plain"], ranks_per_node=2)


def test_a_bad_id_reaches_every_node(on_ranks):
    on_ranks(4, bad_id)


def nccl_kernels(settings):
    runtime = shared_runtime(**settings, ranks_per_node=2, comm_sms=8)
    case = CASES["growth"].on(runtime)
    layer = build(case, runtime)
    forward(case, layer)()
    with torch.profiler.profile() as profile:
        forward(case, layer)()
        runtime.check()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    nccl = [kernel["args"] for kernel in kernels if "nccl" in kernel["name"].lower()]
    used = runtime.partition.sms_used()
    assert len(used["comm"]) <= 8 and not used["comm"] & used["compute"]
    return max(kernel["grid"][0] for kernel in nccl), runtime.partition.lanes.network.sms


@pytest.mark.gpu
def test_nccl_keeps_to_its_share_of_the_budget(pools):
    for blocks, share in pools(4, "cuda").run(nccl_kernels, {"device": "cuda"}):
        assert 1 <= blocks <= share == 4
