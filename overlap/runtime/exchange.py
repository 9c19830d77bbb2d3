"""Dispatch and combine on their own, for users who bring their own experts.

They are not paired with another micro-batch: that one first runs to its end.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from overlap import experts
from overlap.a2a import Exchange, Format, Kind, Rows
from overlap.a2a.header import DISPATCH
from overlap.cuda import Plan, Stream, aligned
from overlap.errors import InputError
from overlap.runtime.codec import Codec, room_for
from overlap.runtime.engine import Engine, refuse_second_derivative
from overlap.runtime.passes import Call, Pass
from overlap.runtime.spec import codec_of


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What `Runtime.dispatch` brought to this rank: a row for each token that picks an expert here.

    Attributes:
        x: [rows, hidden].
        topk_ids: [rows, top_k], counted from this rank's first expert; -1 for other ranks' picks.
        topk_weights: [rows, top_k]; 0 for other ranks' picks.
    """

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    _routed: "_Routed" = field(repr=False)
    #: Ties the combine to the dispatch in the graph, so that a rank whose experts got no rows, and
    #: so never read `x`, still joins the dispatch's backward pass.
    _link: Tensor = field(repr=False)


@dataclass(slots=True)
class _Routed:
    """A call, and which of the tokens that its last hop sees have a pick on this rank.

    Those follow the received rows in what the user gets.
    """

    call: Call
    codec: Codec
    own: Tensor | None = None


def own_picks(call: Call, last: Exchange) -> tuple[Tensor, Tensor]:
    """In a call's first pass: its last hop's tokens that have a pick here, and all tokens' ids.

    Those count from this rank's first expert, and are -1 for other ranks' picks.
    """
    transport, arrivals = call.engine.transport, last.handle.arrivals
    assert arrivals is not None and last.tokens.ids is not None
    count = call.handle.header.experts // transport.ranks
    ids = last.tokens.ids - transport.last_rank * count
    here = (ids >= 0) & (ids < count)
    own = here.any(1).argsort(descending=True, stable=True)[: arrivals.own]
    return own, torch.where(here, ids, -1).int()


def _gather(routed: _Routed, last: Exchange, like: Tensor) -> Rows:
    """Copy a dispatch's rows out of the transport's memory, with the rank's own after them."""
    handle, tokens = last.handle, last.tokens
    if tokens.ids is not None:
        routed.own, ids = own_picks(routed.call, last)
        tokens = Rows(tokens.x, ids, tokens.weights)
    assert routed.own is not None
    first = handle.rows
    out = Format.of(tokens, handle.header.top_k).empty(first + len(routed.own), like.device)
    for own, to in zip(tokens.tensors(), out[first:].tensors(), strict=True):
        torch.index_select(own, 0, routed.own, out=to)
    if last.received is not None and (failed := last.has_failed()) is not None:
        for rows, to in zip(last.received[:first].tensors(), out[:first].tensors(), strict=True):
            poison = rows.new_full((), torch.nan if rows.is_floating_point() else -1)
            torch.where(failed, poison, rows, out=to)
    if how := routed.codec.conversion(like.dtype, like.shape[1]):
        packed, out.x = out.x, room_for(how, like, len(out))
        experts.convert(packed, out.x, how.kernels)
    return out


def _dispatch(routed: _Routed, grad: Tensor) -> Tensor:
    """The backward pass of a combine."""
    engine = routed.call.engine
    engine.interleaver.go_last()
    with engine.running():
        this = Pass()
        this.run(routed.call, Kind.BACKWARD_DISPATCH, Rows(routed.codec.encode(grad)), None)
        return _gather(routed, this.exchange.last, grad).x


class _CombinePass(Pass):
    """The reverse of `_gather`, once the send buffer is free."""

    def __init__(self, rows: Rows, own: Tensor | None) -> None:
        self._rows, self._own = rows, own

    def lower_chunk(self, plan: Plan, stream: Stream, this: Any, chunk: int) -> None:
        plan.call(stream, _CombinePass._scatter, this)

    def _scatter(self) -> None:
        last, rows = self.exchange.last, self._rows
        first = last.handle.rows
        assert self._own is not None
        for sums, own in zip(last.sums.tensors(), rows[first:].tensors(), strict=True):
            sums.zero_()[self._own] = own
        if last.results is not None:
            for to, part in zip(
                last.results[:first].tensors(), rows[:first].tensors(), strict=True
            ):
                to.copy_(part)


def _combine(routed: _Routed, kind: Kind, rows: Rows) -> Rows:
    engine = routed.call.engine
    engine.interleaver.go_last()
    with engine.running():
        this = _CombinePass(rows, routed.own)
        this.run(routed.call, kind, None, Format.of(rows, routed.call.handle.header.top_k))
    return this.exchange.sums


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, routed: _Routed, sent: Rows, x: Tensor, weights: Tensor
    ) -> tuple[Any, ...]:
        ctx.routed, this = routed, Pass()
        this.run(routed.call, Kind.PLAN, sent, None)
        rows = _gather(routed, this.exchange.last, x)
        ctx.mark_non_differentiable(rows.ids)
        return rows.x, rows.ids, rows.weights, x.new_empty(0)

    @staticmethod
    def backward(
        ctx: Any, grad_x: Tensor, _: Any, grad_weights: Tensor, __: Any
    ) -> tuple[Any, ...]:
        refuse_second_derivative()
        grads = _combine(ctx.routed, Kind.BACKWARD_COMBINE, Rows(grad_x, None, grad_weights))
        return None, None, grads.x, grads.weights


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routed: _Routed, rows: Tensor, link: Tensor) -> Tensor:
        ctx.routed = routed
        return _combine(routed, Kind.FORWARD_COMBINE, Rows(rows)).x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        refuse_second_derivative()
        return None, _dispatch(ctx.routed, aligned(grad)), None


def dispatch(
    engine: Engine, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, num_experts: int
) -> Dispatched:
    """See `Runtime.dispatch`."""
    engine.local_experts(num_experts)
    tokens = engine.tokens(x, topk_ids, topk_weights)
    grad = torch.is_grad_enabled() and (x.requires_grad or topk_weights.requires_grad)
    codec, row = codec_of(engine, x.dtype, False), Format.of(tokens, topk_ids.shape[1])
    engine.interleaver.go_last()
    with engine.running():
        sent = Rows(codec.encode(tokens.x), tokens.ids, tokens.weights)
        call = Call.begin(engine, sent, row, layer=DISPATCH, experts=num_experts, grad=grad)
        routed = _Routed(call, codec)
        rows, ids, weights, link = _Dispatch.apply(routed, sent, tokens.x, tokens.weights)
    # The mask also keeps this rank's gradients away from other ranks' picks.
    weights = torch.where(ids >= 0, weights, 0).to(topk_weights.dtype)
    return Dispatched(rows, ids.long(), weights, routed, link)


def combine(engine: Engine, rows: Tensor, dispatched: Dispatched) -> Tensor:
    """See `Runtime.combine`."""
    if not isinstance(dispatched, Dispatched) or dispatched._routed.call.engine is not engine:
        raise InputError("combine needs what this runtime's dispatch returned")
    rows = engine.rows(rows, "rows")
    if len(rows) != len(dispatched.x):
        raise InputError(f"dispatch brought {len(dispatched.x)} rows, but combine got {len(rows)}")
    link = dispatched._link
    if torch.is_grad_enabled() and not link.requires_grad:
        # Whether `rows` need a gradient can differ between ranks, but all must go backward.
        link = link.detach().requires_grad_()
    return _Combine.apply(dispatched._routed, rows, link)
