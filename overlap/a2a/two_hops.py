"""Across nodes: once to each destination node, and then inside it.

Each hop is an ordinary transport. The rows that the outer one delivers to a relay are the inner
one's tokens, and a combine goes the same way back, so a node's results cross as one sum. The outer
hop has a stream of its own, on which it moves the next chunk while the inner one moves this one.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.collective import CollectiveTransport
from overlap.a2a.ops import OPEN
from overlap.a2a.plan import BAD_ID, HEADER, Counts, Plan, refuse_bad_ids, report_width
from overlap.a2a.rows import Format, Rows
from overlap.a2a.tag import Tag
from overlap.a2a.transport import Combine, Dispatch, Hop, Request, Transport
from overlap.a2a.two_hop_plan import TwoHopPlan, outer_reports, relay_report
from overlap.distributed.group import Group
from overlap.sm_partition import Lanes


class TwoHops(Transport):
    """`order` is the world's ranks node by node, in the order in which `outer` has the nodes."""

    def __init__(
        self, group: Group, outer: CollectiveTransport, inner: Hop, order: list[int]
    ) -> None:
        super().__init__(outer.ops, outer.device, group, outer.counters)
        self.outer, self.inner = outer, inner
        self.name, self.staged = f"two-hop {inner.name}", inner.staged
        self._places = None
        if order != group.members:  # as when a launcher deals ranks to the nodes in turn
            places = [order.index(rank) for rank in group.members]
            self._places = torch.tensor(places, device=self.device)

    def _node_by_node(self, ids: Tensor, experts: int) -> Tensor:
        if self._places is None:
            return ids
        each = experts // self.ranks
        moved = self._places[(ids // each).clamp(0, self.ranks - 1)] * each + ids % each
        return torch.where((ids >= 0) & (ids < experts), moved, ids)

    def plan(self, request: Request) -> Plan:
        outer, inner, experts = self.outer, self.inner, request.tag.experts
        with request.stream.use():
            ids = self._node_by_node(request.ids, experts)
            request = replace(request, tokens=replace(request.tokens, ids=ids))
            routes, bounds = outer.cut(request)
            by_rank = self.report(request, self.cut(request)[0], bounds)
            mine = torch.cat(
                [outer.report(request, routes, bounds), by_rank[:, HEADER : HEADER + self.ranks]], 1
            )
        rail = outer.share(mine, request)
        node, chunks = self._share_in_node(rail, replace(request, meanwhile=None))

        across = outer.lay_out(routes, outer_reports(rail, self.ranks), request, chunks)
        inside = inner.lay_out(inner.empty_routes(across.rows, request), node, request, chunks)
        return TwoHopPlan(
            routes,
            inside.chunks,
            inside.top_k,
            inside.experts_per_rank,
            inside.most_rows,
            outer=across,
            inner=inside,
            ids=ids,
        )

    def _share_in_node(self, rail: Counts, request: Request) -> tuple[Counts, int]:
        """The relays' reports, and the call's chunks.

        Those, and any bad id, have come along their rails, and here reach all the other ranks.
        """
        report = relay_report(rail, self.outer.rank, self.ranks)
        culprit = rail[:, :, BAD_ID].any(1).argmax()
        report[:, BAD_ID] = rail[culprit, :, BAD_ID]
        more = np.tile([self.outer.members[culprit], request.chunks_in(rail)], (len(report), 1))
        node = self.inner.share(torch.from_numpy(np.concatenate([report, more], 1)), request)
        refuse_bad_ids(node, request.tag.experts, node[:, 0, -2].tolist())
        return node[:, :, :-2], int(node[:, 0, -1].max())

    def dispatch(self, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag) -> Dispatch:
        assert isinstance(plan, TwoHopPlan)
        return _Dispatch(self, plan, lanes, tokens, tag)

    def combine(self, plan: Plan, lanes: Lanes, row: Format, tag: Tag) -> Combine:
        assert isinstance(plan, TwoHopPlan)
        return _Combine(self, plan, lanes, row, tag)

    def look(self) -> None:
        self.inner.look()
        self.outer.look()


class _Dispatch(Dispatch):
    def __init__(
        self, hops: TwoHops, plan: TwoHopPlan, lanes: Lanes, tokens: Rows, tag: Tag
    ) -> None:
        super().__init__(hops, plan, lanes, tokens)
        has_picks = tokens.ids is not None
        tokens = replace(tokens, ids=plan.ids) if has_picks else tokens
        self._outer = hops.outer.dispatch(plan.outer, lanes.outer_hop, tokens, tag)
        relayed = self._outer.rows
        if relayed.ids is not None:
            relayed = replace(relayed, ids=torch.empty_like(relayed.ids, dtype=torch.int64))
            ranks = hops.inner.ranks
            width = report_width(ranks, ranks * plan.experts_per_rank)
            self._unread_report = torch.empty((1, width), dtype=torch.int64, device=hops.device)
        self._inner = hops.inner.dispatch(plan.inner, lanes, relayed, tag)
        self.rows = self._inner.rows
        if self.rows.ids is not None:
            self.rows.ids.fill_(-1)  # after a failure, fewer rows come than were planned

    def send(self, chunk: int) -> None:
        self._outer.move(chunk)
        self._outer.collect(chunk)
        self.lanes.comm.wait(self._outer.lanes.comm.record())
        self._route(chunk)
        self._inner.send(chunk)

    def _route(self, chunk: int) -> None:
        """Find the relayed rows' slots, now that their picks are here. Backward has them."""
        narrow, wide, inner = self._outer.rows.ids, self._inner.tokens.ids, self._inner
        rows, stream = self._outer.plan.chunks[chunk].rows, self.lanes.comm
        if narrow is None or wide is None or rows.start == rows.stop:
            return
        with stream.use():
            ids = wide[rows].copy_(narrow[rows])
        routes, ranks = inner.plan.routes[rows], inner.transport.ranks
        self.transport.ops.plan(
            stream, OPEN, ids, routes, self._unread_report, [0, len(ids)], ranks
        )

    def receive(self, chunk: int) -> None:
        self._inner.receive(chunk)

    def discard(self, chunk: int) -> None:
        self._inner.discard(chunk)

    def collect(self, chunk: int) -> None:
        self._inner.collect(chunk)


class _Combine(Combine):
    def __init__(
        self, hops: TwoHops, plan: TwoHopPlan, lanes: Lanes, row: Format, tag: Tag
    ) -> None:
        super().__init__(plan, lanes)
        self._inner = hops.inner.combine(plan.inner, lanes, row, tag)
        self._outer = hops.outer.combine(plan.outer, lanes.outer_hop, row, tag, self._inner.result)
        self.rows, self.result = self._inner.rows, self._outer.result

    def reserve(self, chunk: int) -> Rows:
        return self._inner.reserve(chunk)

    def offer(self, chunk: int) -> None:
        self._inner.offer(chunk)

    def send(self, chunk: int) -> None:
        self._inner.send(chunk)

    def receive(self, chunk: int) -> None:
        self._inner.receive(chunk)
        self._outer.lanes.comm.wait(self._inner.summing.record())
        self._outer.move(chunk)
