"""Counts and buffers of jobs that are too large to start, and the figures in docs/cluster.md."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import overlap
from overlap import config_file
from overlap.a2a import Format
from overlap.a2a.counts import Arrivals
from overlap.a2a.ops import Reference
from overlap.distributed import Seat, Topology
from overlap.experiments.sweep.prediction import buffer_bytes
from overlap.moe.router import Router
from tests.a2a.test_ops import Node
from tests.cases import Case, build
from tests.ranks import new_runtime, shared_runtime

ROOT = Path(__file__).parents[2]
EACH, EXPERTS, TOP_K, CHUNKS = 8, 256, 8, 4


def test_a_rank_of_256_needs_only_the_records_for_itself():
    torch.manual_seed(0)
    odds = torch.rand(EXPERTS) ** 4
    picks = [(odds * torch.rand(rank % 23, EXPERTS)).topk(TOP_K).indices for rank in range(256)]
    counts = Node(Reference(), picks, EXPERTS, CHUNKS, packed=True).counts.numpy()
    everyones = torch.cat(picks)
    for rank in range(256):
        arrivals = Arrivals.of(counts[:, rank], rank, CHUNKS)
        assert arrivals.own == (picks[rank] == rank).sum()
        assert (
            arrivals.starts[-1] + arrivals.own == (everyones == rank).sum() == sum(arrivals.picks)
        )


def test_the_topology_of_256_ranks_in_expert_groups_of_64():
    seats = [Seat(f"n{rank // 8}", f"n{rank // 8}", None, None) for rank in range(256)]
    topology = Topology.of(seats, np.arange(256).reshape(4, 64).tolist(), None)
    assert topology.has_two_hops and len(topology.nodes) == len(topology.rails) == 32
    assert topology.rails[9] == list(range(65, 128, 8))


def allocations(paired):
    """A step's, apart from its activations: the rows received in forward, and the results."""
    with new_runtime(device="cpu", transport="peer", ranks_per_node=2) as runtime:
        case = Case(tokens=(30000,) * 4, hidden=128, intermediate=8, experts=8, top_k=3).on(runtime)
        hops, layer = runtime.transport, build(case, runtime)
        x, ids, weights, _ = case.inputs(runtime.rank)
        row, empty, made = Format(case.dtype, 128, 3, True, True), Format.empty, []

        def spy(row, rows, device):
            made[-1] += rows * row.bytes
            return empty(row, rows, device)

        def begin_pass(*arguments, begin=hops.open):
            made.append(0)
            with mock.patch.object(Format, "empty", spy):
                return begin(*arguments)

        def allocate(*arguments, allocate=hops.allocate):
            with mock.patch.object(Format, "empty", spy):
                allocate(*arguments)

        with (
            mock.patch.object(hops, "open", side_effect=begin_pass) as opened,
            mock.patch.object(hops, "allocate", allocate),
        ):
            overlap.forward_backward(
                layer, lambda x: layer.experts(x, ids, weights).sum(), [x] * (1 + paired)
            )
        handle, first_forward, last_backward = opened.call_args.args[0], made[0], made[-1]
        temporary = last_backward - len(x) * row._replace(ids=False).bytes
        if paired:
            temporary += first_forward - (len(x) + handle.outer.rows) * row.x_bytes
        leaving = max(map(sum, handle.outer.sent))
        formula = buffer_bytes(row, handle.inner.most_rows, handle.outer.rows, leaving, paired)
        shared = sum(memory.size for memory in hops.inner.buffers.memories())
        assert 0.95 * formula < temporary + shared < 1.02 * formula, (temporary, shared, formula)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.quick(paired=True)
def test_the_formula_gives_what_is_allocated(pools, paired):
    pools(4, "cpu").run(allocations, paired)


@pytest.fixture(scope="module")
def deepseek():
    """[rank, token, rank]: where each token has a pick."""
    config = config_file.load(ROOT / "configs/deepseek_v3.yaml")
    torch.manual_seed(0)
    router = Router(1024, EXPERTS, TOP_K, config.router, shared_runtime(device="cpu"))
    with torch.no_grad():
        picks = torch.stack([router(torch.randn(4096, 1024))[0] for _ in range(64)])
    goes = torch.zeros(64, 4096, 64, dtype=torch.bool).scatter_(2, picks // 4, True)
    return picks, goes, (ROOT / "docs/cluster.md").read_text()


def test_the_saving_for_deepseek_v3(deepseek):
    picks, goes, page = deepseek
    home = torch.arange(64)[:, None, None] // EACH
    per_pick = float((picks // 32 != home).sum()) / (64 * 4096)
    nodes = goes.unflatten(2, (-1, EACH)).any(3) & (torch.arange(8) != home)
    assert f"| each pick | {per_pick:.1f} |" in page
    assert f"| **each node** | **{float(nodes.sum()) / (64 * 4096):.1f}** |" in page


def test_deepseek_v3s_buffers_at_twice_the_mean_load(deepseek):
    _, goes, page = deepseek
    received = float(goes.sum()) / 64
    relayed = float(goes.unflatten(2, (-1, EACH)).any(3).sum()) / 64
    row = Format(torch.bfloat16, 7168, TOP_K, ids=True, weights=True)
    leaving = 4 * 4096 // CHUNKS  # all four of every token's nodes are remote
    size = buffer_bytes(row, int(2 * received), int(2 * relayed), leaving, paired=True) / 2**30
    assert f"{size:.1f} GiB" in page and f"about {round(received, -3):,.0f} rows" in page
