"""Dispatch and combine on their own, for users who bring their own experts.

They are not paired with another micro-batch: that one first runs to its end.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from overlap.a2a import Exchange, Plan, Rows
from overlap.cuda import Stream, aligned
from overlap.errors import InputError
from overlap.runtime.engine import Call, Engine, refuse_second_derivative
from overlap.schedulers import Phase, execute, transfer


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
    _call: Call = field(repr=False)
    #: Ties the combine to the dispatch in the graph, so that a rank whose experts got no rows, and
    #: so never read `x`, still joins the dispatch's backward pass.
    _link: Tensor = field(repr=False)


def plan_of(dispatched: Dispatched) -> Plan:
    """The routes by which it came."""
    return dispatched._call.plan


def _dispatch(call: Call, kind: Exchange, tokens: Rows) -> Rows:
    call.engine.turns.go_last()
    with call.engine.running():
        lanes = call.engine.lanes
        dispatch = call.dispatch(kind, lanes, tokens)
        work = {Phase.DISPATCH: dispatch.move, Phase.EXPERTS: dispatch.collect}
        execute(transfer(Phase.DISPATCH), lanes, work, backward=kind is Exchange.BACKWARD_DISPATCH)
        rows = dispatch.rows
        if rows.x is dispatch.tokens.x:  # a single rank's
            rows = Rows(*(part.clone() for part in rows.tensors()))
        x = call.codec.room(rows.x, tokens.x)
        call.codec.arrive(Stream.current(x.device), rows.x, x, slice(None))
    return replace(rows, x=x)


def _combine(call: Call, kind: Exchange, rows: Rows) -> Rows:
    call.engine.turns.go_last()
    with call.engine.running():
        lanes = call.engine.lanes
        combine = call.combine(kind, lanes, rows.x)

        def offer(chunk: int) -> None:
            reserved = combine.reserve(chunk)
            with lanes.compute.use():
                for to, part in zip(reserved.tensors(), rows.tensors(), strict=True):
                    to.copy_(part)
            combine.offer(chunk)

        work = {Phase.EXPERTS: offer, Phase.COMBINE: combine.move}
        execute(transfer(Phase.COMBINE), lanes, work, backward=kind is Exchange.BACKWARD_COMBINE)
    return combine.result


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Any, ...]:
        ctx.call = call
        rows = _dispatch(call, Exchange.FORWARD_DISPATCH, Rows(x, ids, weights))
        ctx.mark_non_differentiable(rows.ids)
        return rows.x, rows.ids, rows.weights, x.new_empty(0)

    @staticmethod
    def backward(
        ctx: Any, grad_x: Tensor, _: Any, grad_weights: Tensor, __: Any
    ) -> tuple[Any, ...]:
        refuse_second_derivative()
        grads = _combine(ctx.call, Exchange.BACKWARD_COMBINE, Rows(grad_x, None, grad_weights))
        return None, grads.x, None, grads.weights


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, rows: Tensor, link: Tensor) -> Tensor:
        ctx.call = call
        return _combine(call, Exchange.FORWARD_COMBINE, Rows(rows)).x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        refuse_second_derivative()
        return None, _dispatch(ctx.call, Exchange.BACKWARD_DISPATCH, Rows(aligned(grad))).x, None


def dispatch(
    engine: Engine, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, num_experts: int
) -> Dispatched:
    """See `Runtime.dispatch`."""
    engine.local_experts(num_experts)
    tokens = engine.tokens(x, topk_ids, topk_weights)
    grad = torch.is_grad_enabled() and (x.requires_grad or topk_weights.requires_grad)
    engine.turns.go_last()
    call = engine.plan(tokens, layer=-1, experts=num_experts, grad=grad)
    rows, ids, weights, link = _Dispatch.apply(call, *tokens.tensors())
    # The mask also keeps this rank's gradients away from other ranks' picks.
    weights = torch.where(ids >= 0, weights, 0).to(topk_weights.dtype)
    return Dispatched(rows, ids.long(), weights, call, link)


def combine(engine: Engine, rows: Tensor, dispatched: Dispatched) -> Tensor:
    """See `Runtime.combine`."""
    if not isinstance(dispatched, Dispatched) or dispatched._call.engine is not engine:
        raise InputError("combine needs what this runtime's dispatch returned")
    rows = engine.rows(rows, "rows")
    if len(rows) != len(dispatched.x):
        raise InputError(f"dispatch brought {len(dispatched.x)} rows, but combine got {len(rows)}")
    link = dispatched._link
    if torch.is_grad_enabled() and not link.requires_grad:
        # Whether `rows` need a gradient can differ between ranks, but all must go backward.
        link = link.detach().requires_grad_()
    return _Combine.apply(dispatched._call, rows, link)
