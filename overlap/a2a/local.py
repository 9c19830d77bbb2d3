"""A single rank. The tokens are the rows and nothing moves, unless some have no pick at all."""

from dataclasses import replace
from functools import cached_property

import torch

from overlap.a2a.capacity import Capacity, Fault
from overlap.a2a.ops import OPEN, Alarm, Places, Placing
from overlap.a2a.plan import Chunk, Plan, refuse_bad_ids
from overlap.a2a.rows import Format, Rows
from overlap.a2a.tag import Tag
from overlap.a2a.transport import Combine, Dispatch, Request, Transport
from overlap.sm_partition import Lanes


class LocalTransport(Transport):
    """Plans to check the ids and to count the picks."""

    name = "local"
    pieces = 16
    plans_ahead = True

    @cached_property
    def _alarm(self) -> Alarm:
        pinned = self.device.type == "cuda"
        fault = torch.zeros(len(Fault._fields), dtype=torch.int32, device="cpu", pin_memory=pinned)
        return Alarm(fault.numpy())

    def look(self) -> None:
        if self._alarm.fault[0]:
            self.health.fail(Fault(*self._alarm.fault.tolist()).describe(self.members))

    def plan(self, request: Request) -> Plan:
        ids, tag, row, stream = request.ids, request.tag, request.row, request.stream
        with stream.use():
            routes, bounds = self.cut(request)
            reports = self.report(request, routes, bounds)
            # No size depends on the picks, unless the experts need them. Every token keeps its row.
            every = [Chunk([], slice(0, len(ids)), None)]
            plan = Plan(routes, every, row.top_k, tag.experts, len(ids))
            if request.capacity_factor and not request.counts:
                placing = Placing(Capacity.of(1, [len(ids)], row.top_k, 1), 1, 0, tag.layer)
                unread = self.empty_layout(len(reports))
                self.ops.lay_out(stream, OPEN, self._alarm, reports[None], placing, unread)
                return plan
            reports = reports.to("cpu", non_blocking=True)
        arrived = stream.record()

        def confirm() -> None:
            if arrived is not None:
                arrived.synchronize()
            refuse_bad_ids(reports.numpy()[None], tag.experts, self.members)

        if request.counts:
            confirm()
            return self.lay_out(routes, reports.numpy()[None], request, 1)
        # The host waits after it has queued the experts, so the GPU never idles.
        return replace(plan, confirm=confirm)

    def dispatch(self, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag) -> Dispatch:
        return _Dispatch(self, plan, lanes, tokens)

    def combine(self, plan: Plan, lanes: Lanes, row: Format, tag: Tag) -> Combine:
        return _Combine(self, plan, lanes, row)


class _Dispatch(Dispatch):
    def __init__(self, transport: Transport, plan: Plan, lanes: Lanes, tokens: Rows) -> None:
        super().__init__(transport, plan, lanes, tokens)
        if plan.rows < plan.tokens:
            self.rows = Format.of(tokens, plan.top_k).empty(plan.rows, transport.device)
        else:
            self.rows = tokens if tokens.ids is None else replace(tokens, ids=tokens.ids.int())

    def send(self, chunk: int) -> None:
        pass

    def collect(self, chunk: int) -> None:
        if self.rows.x is not self.tokens.x:
            super().collect(chunk)


class _Combine(Combine):
    def __init__(self, transport: Transport, plan: Plan, lanes: Lanes, row: Format) -> None:
        super().__init__(plan, lanes)
        self._ops = transport.ops
        self.rows = self.result = row.empty(plan.tokens, transport.device)
        if plan.rows < plan.tokens:
            self.rows = row.empty(plan.rows, transport.device)

    def receive(self, chunk: int) -> None:
        if self.rows is self.result:
            return
        for piece in self.plan.chunks[chunk].pieces:
            out, routes = self.result[piece.tokens], self.plan.routes[piece.tokens]
            self._ops.combine(self.lanes.comm, OPEN, out, routes, Places([self.rows], piece.first))
