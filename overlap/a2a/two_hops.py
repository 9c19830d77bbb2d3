"""Across nodes: once to each destination node, and then inside it.

A rank's **relay** on another node is the rank with the same index there. Each hop is an ordinary
transport. The rows that the outer one delivers to a relay are the inner one's tokens, and a combine
goes the same way back, so a node's results cross as one sum. The outer hop has a stream of its own,
on which it moves the next chunk while the inner one moves this one.

The picks cross first, ahead of all rows, so that the inner hop can count and place like any other.
A relay also delivers rows to itself, or it would have to keep all that it has passed on until the
backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from overlap.a2a.handle import Exchange, Handle, Request
from overlap.a2a.header import Header
from overlap.a2a.link import Link
from overlap.a2a.rows import Format, Rows
from overlap.a2a.transport import Hop, Lowering, Transport
from overlap.config import RuntimeConfig
from overlap.cuda import Plan
from overlap.sm_partition import Lanes


@dataclass(slots=True, kw_only=True)
class TwoHandles(Handle):
    """One for each hop."""

    outer: Handle
    inner: Handle | None = None
    #: Until the first pass has ended: the picks that cross, and what the inner hop was asked for.
    picks_sent: tuple[Tensor, ...] = ()
    inside: Request | None = None


class _Exchange(Exchange):
    handle: TwoHandles
    outer: Exchange
    inner: Exchange
    #: What the experts get of `inner`.
    delivered: Exchange

    @property
    def last(self) -> Exchange:
        return self.delivered


def _received_only(inner: Exchange, device: torch.device) -> Exchange:
    """The same pass as that of a rank which has no tokens of its own."""
    spec, handle = inner.spec, replace(inner.handle, bounds=[0] * len(inner.handle.bounds))
    exchange = Exchange(handle, inner.header, spec, inner.lanes)
    exchange.received, exchange.results = inner.received, inner.results
    if spec.out is not None:
        exchange.tokens = spec.out.empty(0, device)
    if spec.back is not None:
        exchange.sums = spec.back.empty(0, device)
    return exchange


class TwoHops(Transport):
    """`order` is the `members` node by node, in the order in which `outer` has the nodes."""

    counts_by_collective = True
    _exchange = _Exchange

    def __init__(
        self, members: list[int], rank: int, outer: Transport, inner: Hop, order: list[int]
    ) -> None:
        super().__init__(outer.ops, outer.device, outer.health, members, rank, outer.counters)
        self.outer, self.inner, self.last_rank = outer, inner, inner.rank
        self.name, self.staged = f"two-hop {inner.name}", inner.staged
        inner.is_second, inner.to_self, self._places = True, True, None
        if order != members:  # as when a launcher deals ranks to the nodes in turn
            places = [order.index(rank) for rank in members]
            self._places = torch.tensor(places, device=self.device)

    @property
    def link(self) -> Link | None:
        return self.inner.link

    @property
    def last_hop(self) -> Transport:
        return self.inner

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        self.inner.configure(config, lanes)
        self.outer.configure(config, lanes)

    def _picks(self, request: Request) -> tuple[Tensor, Tensor]:
        """The ids with the experts numbered node by node, and rows of them and their weights.

        Those are int32 words, so that both cross together.
        """
        ids, weights = request.tokens.ids, request.tokens.weights
        assert ids is not None and weights is not None
        if self._places is not None:
            experts = request.header.experts
            each = experts // self.ranks
            moved = self._places[(ids // each).clamp(0, self.ranks - 1)] * each + ids % each
            ids = torch.where((ids >= 0) & (ids < experts), moved, ids)
        return ids, torch.cat([ids.int(), weights.detach().view(torch.int32)], 1)

    def _inside(self, request: Request, bounds: list[int]) -> Request:
        """For the relayed rows. Their `x` is only a shape, and `_unpack` gives them their picks."""
        header, chunks, rows = request.header, len(bounds) - 1, bounds[-1]
        row = Format.of(request.tokens, header.top_k)
        ids = torch.empty((rows, row.top_k), dtype=torch.int64, device=self.device)
        x = request.tokens.x.new_empty(()).expand(rows, row.hidden)
        return Request(
            header._replace(experts=header.experts // self.outer.ranks),
            Rows(x, ids, torch.empty_like(ids, dtype=row.weight_dtype)), lambda _: (1,) * chunks,
            chunks, request.stream, request.channel, request.by_expert, bounds=bounds,
            levelling=request.levelling,
        )  # fmt: skip

    @staticmethod
    def _unpack(words: Tensor, first_expert: int, inside: Request) -> None:
        """On the request's stream. This node's experts have the ids from `first_expert` on."""
        header, relayed = inside.header, inside.tokens
        assert relayed.ids is not None and relayed.weights is not None
        with inside.stream.use():
            local = words[:, : header.top_k] - first_expert
            relayed.ids.copy_(torch.where((local >= 0) & (local < header.experts), local, -1))
            relayed.weights.view(torch.int32).copy_(words[:, header.top_k :])

    def _begin_inside(self, handle: TwoHandles, inside: Request) -> None:
        handle.picks_sent += tuple(inside.tokens.tensors())
        if inside.levelling:  # at the relays, so that a copy stays inside its node
            handle.inner, inside = self.inner.spares.begin(inside)
            handle.placement = handle.inner.placement
        else:
            handle.inner = self.inner.begin(inside)
        handle.inside = inside

    def open(
        self,
        handle: Handle,
        header: Header,
        tokens: Rows | None,
        back: Format | None,
        lanes: Lanes,
        channel: int,
    ) -> Exchange:
        exchange = super().open(handle, header, tokens, back, lanes, channel)
        assert isinstance(exchange, _Exchange) and isinstance(handle, TwoHandles)
        assert handle.inner is not None
        rows = None if tokens is None else Rows(tokens.x)
        exchange.outer = self.outer.open(handle.outer, header, rows, back, lanes, channel)
        relayed = exchange.outer.received
        if relayed is not None and handle.inside is not None:
            relayed = Rows(relayed.x, handle.inside.tokens.ids, handle.inside.tokens.weights)
        inside = header._replace(experts=handle.inner.header.experts)
        exchange.delivered = exchange.inner = self.inner.open(
            handle.inner, inside, relayed, back, lanes, channel
        )
        exchange.inner.sums_at = exchange.outer.results
        return exchange

    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        assert isinstance(exchange, _Exchange)
        self.inner.allocate(exchange.inner, send_again)
        self.outer.allocate(exchange.outer, send_again)
        if exchange.spec.back is not None:
            exchange.outer.results, exchange.sums = exchange.inner.sums, exchange.outer.sums
        if self.inner.to_self:
            exchange.delivered = _received_only(exchange.inner, self.device)

    def finish(self, exchange: Exchange) -> None:
        assert isinstance(exchange, _Exchange)
        exchange.handle.picks_sent, exchange.handle.inside = (), None
        self.outer.finish(exchange.outer)
        self.inner.finish(exchange.inner)

    def key(self, exchange: Exchange) -> Any:
        assert isinstance(exchange, _Exchange)
        return exchange.outer.spec, exchange.inner.spec

    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        assert isinstance(exchange, _Exchange)
        outer = self.outer.lowering(exchange.outer, this.outer)
        return _Lowering(outer, self.inner.lowering(exchange.inner, this.inner))

    def look(self) -> None:
        self.inner.look()
        self.outer.look()


class _Lowering(Lowering):
    def __init__(self, outer: Lowering, inner: Lowering) -> None:
        self._outer, self._inner = outer, inner

    def send(self, plan: Plan, chunk: int) -> None:
        self._outer.send(plan, chunk)
        self._outer.hand_over(plan, chunk, self._inner.sending)
        self._inner.send(plan, chunk)

    def receive(self, plan: Plan, chunk: int) -> None:
        self._inner.receive(plan, chunk)

    def acquire(self, plan: Plan, chunk: int) -> None:
        self._inner.acquire(plan, chunk)

    def publish(self, plan: Plan, chunk: int) -> None:
        self._inner.publish(plan, chunk)

    def combine(self, plan: Plan, chunk: int) -> None:
        self._inner.combine(plan, chunk)
        plan.follow(self._outer.sending, self._inner.summing)
        self._outer.combine(plan, chunk)
