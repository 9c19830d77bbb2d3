"""Plans and buffers of jobs that are too large to start, and the figures in docs/cluster.md."""

import weakref
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import overlap
from overlap import config_file
from overlap.a2a import Format
from overlap.a2a.ops import OPEN, Reference
from overlap.a2a.plan import HEADER, cut, lay_out, report_width
from overlap.a2a.shared import box_bytes
from overlap.a2a.two_hop_plan import outer_reports, relay_report
from overlap.cuda import Stream
from overlap.distributed import Seat, Topology
from overlap.experiments.sweep.prediction import buffer_bytes
from overlap.moe.router import Router
from tests.cases import Case, build, forward
from tests.ranks import shared_runtime

ROOT = Path(__file__).parents[2]
EACH, EXPERTS, TOP_K, CHUNKS = 8, 256, 8, 4


def count(ids, ranks, experts, bounds):
    routes = torch.empty(len(ids), min(TOP_K, ranks), 2, dtype=torch.int32)
    reports = torch.empty(len(bounds) - 1, report_width(ranks, experts), dtype=torch.int64)
    Reference().plan(Stream(ids.device), OPEN, ids, routes, reports, bounds, ranks)
    return routes, reports.numpy()


@dataclass
class Plans:
    """Every rank's plans, for nodes of eight, from every rank's picks."""

    outer: list
    relay_reports: list
    inner: list

    @classmethod
    def of(cls, picks):
        ranks, nodes, routes, reports = len(picks), len(picks) // EACH, [], []
        for ids in picks:
            bounds = cut(len(ids), CHUNKS, 1, 1)
            by_node, by_rank = (count(ids, n, EXPERTS, bounds) for n in (nodes, ranks))
            routes.append(by_node[0])
            reports.append(np.concatenate([by_node[1], by_rank[1][:, HEADER : HEADER + ranks]], 1))
        rails = [np.stack(reports[rank % EACH :: EACH]) for rank in range(ranks)]
        relayed = [relay_report(rails[rank], rank // EACH, ranks) for rank in range(ranks)]
        same = {"chunks": CHUNKS, "top_k": TOP_K}
        outer, inner = [], []
        for rank in range(ranks):
            node, index = divmod(rank, EACH)
            across = outer_reports(rails[rank], ranks)
            inside = np.stack(relayed[node * EACH :][:EACH])
            outer.append(lay_out(routes[rank], across, rank=node, ranks=nodes, **same))
            inner.append(lay_out(torch.empty(0), inside, rank=index, ranks=EACH, **same))
        return cls(outer, relayed, inner)


def test_plans_for_256_ranks():
    torch.manual_seed(0)
    odds = torch.rand(EXPERTS) ** 4
    picks = [(odds * torch.rand(rank % 23, EXPERTS)).topk(TOP_K).indices for rank in range(256)]
    plans, everyones = Plans.of(picks), torch.cat(picks)
    row = Format(torch.bfloat16, 7168, TOP_K, ids=True, weights=True)

    for relay in range(256):
        node, index = divmod(relay, EACH)
        # Carry the picks over the outer hop by the plans, as the kernels would.
        arrived = torch.full((plans.outer[relay].rows, TOP_K), -2)
        for source in range(index, 256, EACH):
            plan = plans.outer[source]
            for piece in (piece for chunk in plan.chunks for piece in chunk.pieces):
                routes = plan.routes[piece.tokens]
                goes = routes[..., 0] == node
                slots = routes[..., 1][goes] + piece.first[node]
                assert (arrived[slots] == -2).all()
                arrived[slots] = picks[source][piece.tokens][goes.any(1)]
        assert (arrived // EACH == node).any(1).all()

        local = torch.where(arrived // EACH == node, arrived % EACH, -1)
        bounds = [0, *(chunk.rows.stop for chunk in plans.outer[relay].chunks)]
        assert np.array_equal(count(local, EACH, EACH, bounds)[1], plans.relay_reports[relay])

        inner, mates = plans.inner[relay], plans.inner[node * EACH :][:EACH]
        assert inner.rows == (everyones == relay).sum() == sum(c.picks[0] for c in inner.chunks)
        assert inner.most_rows == max(mate.rows for mate in mates)
        box = torch.empty(box_bytes(row, inner.most_rows), dtype=torch.uint8, device="meta")
        assert inner.most_rows <= len(row.view(box)) <= 1.25 * inner.most_rows + 2**20 / row.bytes


def test_the_topology_of_256_ranks_in_expert_groups_of_64():
    seats = [Seat(f"n{rank // 8}", f"n{rank // 8}", None, None) for rank in range(256)]
    topology = Topology.of(seats, np.arange(256).reshape(4, 64).tolist(), None)
    assert topology.has_two_hops and len(topology.nodes) == len(topology.rails) == 32
    assert topology.rails[9] == list(range(65, 128, 8))


def most_leaving(plan, node):
    return max(sum(p.sent) - p.sent[node] for chunk in plan.chunks for p in chunk.pieces)


def allocations():
    """A forward pass's, apart from its activations: the rows received and the output."""
    runtime = shared_runtime(device="cpu", transport="peer", ranks_per_node=2, timeout=61)
    case = Case(tokens=(3000,) * 4, hidden=128, experts=8, top_k=3).on(runtime)
    layer, hops, made, empty = build(case, runtime), runtime.transport, [], Format.empty

    def spy(row, rows, device):
        made.append(rows * row.bytes)
        return empty(row, rows, device)

    with (
        mock.patch.object(Format, "empty", spy),
        mock.patch.object(hops, "dispatch", wraps=hops.dispatch) as dispatch,
    ):
        forward(case, layer)
    plan, row = dispatch.call_args.args[0], Format(case.dtype, 128, 3, ids=True, weights=True)
    temporary = sum(made) - plan.rows * row.bytes - 3000 * 128 * case.dtype.itemsize
    leaving = most_leaving(plan.outer, runtime.rank // 2)
    formula = buffer_bytes(row, plan.most_rows, plan.outer.rows, leaving, passes=2)
    boxes = sum(len(box.blocks[0]) for box in hops.inner._memory.values())
    assert 0.98 * formula < temporary + boxes <= formula


def test_the_formula_gives_what_is_allocated(pools):
    pools(4, "cpu").run(allocations)


def open_passes():
    """The most passes of the outer hop whose scratch is alive at once."""
    runtime = shared_runtime(device="cpu", transport="peer", ranks_per_node=2)
    model = torch.nn.Sequential(*(build(Case(), runtime) for _ in range(3)))
    alive, counts, outer = weakref.WeakSet(), [], runtime.transport.outer

    def watched(begin):
        def spy(*arguments):
            alive.add(made := begin(*arguments))
            counts.append(len(alive))
            return made

        return spy

    with mock.patch.multiple(
        outer, dispatch=watched(outer.dispatch), combine=watched(outer.combine)
    ):
        overlap.forward_backward(model, lambda x: model(x).sum(), torch.randn(3, 8, 64))
    return max(counts)


def test_paired_microbatches_hold_three_passes(pools):
    assert pools(4, "cpu").run(open_passes) == [3] * 4


@pytest.fixture(scope="module")
def deepseek():
    config = config_file.load(ROOT / "configs/deepseek_v3.yaml")
    torch.manual_seed(0)
    router = Router(1024, EXPERTS, TOP_K, config.router, shared_runtime(device="cpu"))
    with torch.no_grad():
        picks = [router(torch.randn(4096, 1024))[0] for _ in range(64)]
    return picks, Plans.of(picks), (ROOT / "docs/cluster.md").read_text()


def test_the_saving_for_deepseek_v3(deepseek):
    picks, plans, page = deepseek
    remote = [ids // 32 != rank // EACH for rank, ids in enumerate(picks)]
    per_pick = float(torch.cat(remote).sum()) / (64 * 4096)
    per_node = sum(plan.traffic[0].sum() for plan in plans.outer) / (64 * 4096)
    assert f"| each pick | {per_pick:.1f} |" in page
    assert f"| **each node** | **{per_node:.1f}** |" in page


def test_deepseek_v3s_buffers_at_twice_the_mean_load(deepseek):
    _, plans, page = deepseek
    received, relayed = (np.mean([p.rows for p in hop]) for hop in (plans.inner, plans.outer))
    row = Format(torch.bfloat16, 7168, TOP_K, ids=True, weights=True)
    leaving = 4 * 4096 // CHUNKS  # all four of every token's nodes are remote
    size = buffer_bytes(row, int(2 * received), int(2 * relayed), leaving, passes=3) / 2**30
    assert size < 4
    assert f"{size:.1f} GiB" in page and f"about {round(received, -3):,.0f} rows" in page
