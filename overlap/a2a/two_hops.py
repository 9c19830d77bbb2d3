"""Across nodes: once to each destination node, and then inside it.

A rank's **relay** on another node is the rank with the same index there. Each hop is an ordinary
transport. The rows that the outer one delivers to a relay are the inner one's tokens, and a combine
goes the same way back, so a node's results cross as one sum. The outer hop has a stream of its own,
on which it moves the next chunk while the inner one moves this one.

The picks cross first, ahead of all rows, so that the inner hop can count and place like any other.
A relay also delivers rows to itself, or it would have to keep all that it has passed on until the
backward pass. Only over `host` does it read them in place, since they would cross PCIe twice.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from overlap.a2a.collective import CollectiveHandle, CollectiveTransport
from overlap.a2a.counts import refuse_bad_id
from overlap.a2a.handle import Exchange, Handle, Request
from overlap.a2a.header import Header
from overlap.a2a.link import Link
from overlap.a2a.rows import Format, Rows
from overlap.a2a.transport import Hop, Lowering, Transport
from overlap.config import RuntimeConfig
from overlap.cuda import Plan, Stream
from overlap.distributed import Group
from overlap.sm_partition import Lanes


@dataclass(slots=True, kw_only=True)
class _Handle(Handle):
    outer: CollectiveHandle
    inner: Handle | None = None
    #: Until the first pass has ended: the picks that cross, and those of the relayed rows.
    picks_sent: tuple[Tensor, ...] = ()
    relayed: Rows | None = None


class _Exchange(Exchange):
    handle: _Handle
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
    """`order` is the world's ranks node by node, in the order in which `outer` has the nodes."""

    counts_by_collective = True
    _exchange = _Exchange

    def __init__(
        self, group: Group, outer: CollectiveTransport, inner: Hop, order: list[int]
    ) -> None:
        super().__init__(
            outer.ops, outer.device, group.health, group.members, group.rank, outer.counters
        )
        self.outer, self.inner, self.last_rank = outer, inner, inner.rank
        self.name, self.staged = f"two-hop {inner.name}", inner.staged
        inner.is_second, inner.to_self, self._places = True, not inner.staged, None
        if order != group.members:  # as when a launcher deals ranks to the nodes in turn
            places = [order.index(rank) for rank in group.members]
            self._places = torch.tensor(places, device=self.device)

    @property
    def link(self) -> Link | None:
        return self.inner.link

    @property
    def last_hop(self) -> Transport:
        return self.inner

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        if config.capacity_factor and self.health.rank == 0:
            warnings.warn(
                "capacity_factor has no effect on two hops: NCCL needs the counts on the host",
                stacklevel=2,
            )
        self.inner.configure(config, lanes)
        self.outer.configure(config, lanes)

    def _node_by_node(self, ids: Tensor, experts: int) -> Tensor:
        if self._places is None:
            return ids
        each = experts // self.ranks
        moved = self._places[(ids // each).clamp(0, self.ranks - 1)] * each + ids % each
        return torch.where((ids >= 0) & (ids < experts), moved, ids)

    def _across(self, request: Request, ids: Tensor) -> Request:
        tokens = Rows(request.tokens.x, ids, request.tokens.weights)
        return request._replace(tokens=tokens, by_expert=False, capacity_factor=None)

    def _inside(self, header: Header) -> Header:
        return header._replace(experts=header.experts // self.outer.ranks)

    def begin(self, request: Request) -> Handle:
        assert request.tokens.ids is not None and request.tokens.weights is not None
        ids = self._node_by_node(request.tokens.ids, request.header.experts)
        # As rows of words, so that ids and weights take one collective.
        picks = torch.cat([ids.int(), request.tokens.weights.detach().view(torch.int32)], 1)
        outer = self.outer.begin(self._across(request, ids))
        assert isinstance(outer, CollectiveHandle)
        return _Handle(
            request.header, len(ids), 1, [0, len(ids)], outer=outer, picks_sent=(ids, picks)
        )

    def agree(self, handle: Handle, request: Request) -> None:
        """The sizes and any bad id have come along their rails, and reach the rest in each node."""
        assert isinstance(handle, _Handle)
        header, outer, (ids, picks) = request.header, handle.outer, handle.picks_sent
        node = self.inner.gather(request, self.outer.read_counts(outer))
        refuse_bad_id(
            *min(((rank, bad) for _, rank, bad in node if bad), default=(0, 0)), header.experts
        )
        handle.most_tokens = max(tokens for tokens, _, _ in node)
        self.outer.place(outer, self._across(request, ids), handle.most_tokens)
        handle.chunks, handle.bounds, handle.sized = outer.chunks, outer.bounds, True

        assert outer.arrivals is not None
        handle.relayed = self._relay_picks(handle, request, Rows(picks))
        inside = Request(
            self._inside(header), handle.relayed, lambda _: (1,) * outer.chunks, outer.chunks,
            request.stream, request.channel, request.by_expert, bounds=outer.arrivals.starts,
            levelling=request.levelling,
        )  # fmt: skip
        if request.levelling:  # at the relays, so that a copy stays inside its node
            handle.inner, inside = self.inner.spares.begin(inside)
            handle.placement = handle.inner.placement
        else:
            handle.inner = self.inner.begin(inside)
        self.inner.agree(handle.inner, inside)

    def _relay_picks(self, handle: _Handle, request: Request, picks: Rows) -> Rows:
        """Returns the relayed rows' picks, counted in this node. Their `x` is only a shape."""
        outer, top_k, stream = handle.outer, request.header.top_k, request.stream.resolved()
        words, row = Format.of(picks, top_k), Format.of(request.tokens, top_k)
        packed, arrived = self.outer.scratch(outer, words), words.empty(outer.rows, self.device)
        ids = arrived.x.new_empty((outer.rows, top_k), dtype=torch.int64)
        weights = torch.empty_like(ids, dtype=row.weight_dtype)
        handle.picks_sent += (packed.x, arrived.x)
        stream.wait(Stream.current(self.device).record())
        for piece in range(outer.chunks):
            self.outer.send_piece(
                outer, piece, picks, packed, arrived, request.stream, request.header
            )
        each = self._inside(request.header).experts
        with stream.use():
            local = arrived.x[:, :top_k] - self.outer.rank * each
            ids.copy_(torch.where((local >= 0) & (local < each), local, -1))
            weights.view(torch.int32).copy_(arrived.x[:, top_k:])
        assert outer.traffic is not None
        self.counters.add_pass(outer.traffic, words.bytes, 0)
        return Rows(request.tokens.x.new_empty(()).expand(outer.rows, row.hidden), ids, weights)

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
        assert isinstance(exchange, _Exchange) and isinstance(handle, _Handle)
        assert handle.inner is not None
        rows = None if tokens is None else Rows(tokens.x)
        exchange.outer = self.outer.open(handle.outer, header, rows, back, lanes, channel)
        relayed = exchange.outer.received
        if relayed is not None and handle.relayed is not None:
            relayed = Rows(relayed.x, handle.relayed.ids, handle.relayed.weights)
        inside = header._replace(experts=handle.inner.header.experts)
        exchange.delivered = exchange.inner = self.inner.open(
            handle.inner, inside, relayed, back, lanes, channel
        )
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
        exchange.handle.picks_sent, exchange.handle.relayed = (), None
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
        plan.follow(self._inner.sending, self._outer.sending)
        self._inner.send(plan, chunk)

    def receive(self, plan: Plan, chunk: int) -> None:
        self._inner.receive(plan, chunk)

    def acquire(self, plan: Plan, chunk: int) -> None:
        self._inner.acquire(plan, chunk)

    def publish(self, plan: Plan, chunk: int) -> None:
        self._inner.publish(plan, chunk)

    def combine(self, plan: Plan, chunk: int) -> None:
        self._inner.combine(plan, chunk)
        plan.follow(self._outer.summing, self._inner.summing)
        self._outer.combine(plan, chunk)
