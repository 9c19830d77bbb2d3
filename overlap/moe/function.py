"""Dispatch, experts and combine as one autograd function, so that a schedule can overlap them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from overlap import experts
from overlap.a2a import Plan, Rows, Stage
from overlap.moe.engine import Call, dense
from overlap.schedulers import Phase, execute


@dataclass(frozen=True)
class Recipe:
    """What the function needs beside its tensors."""

    call: Call
    path: experts.Path
    activation: str
    #: What the weights' gradients are multiplied by.
    grad_scale: float


def batch_of(plan: Plan, x: Tensor) -> experts.Batch:
    """The received rows `x`, as the experts see them."""
    chunks = plan.chunks
    return experts.Batch(x, plan.top_k, [c.rows for c in chunks], [c.picks for c in chunks])


class ExpertParallel(torch.autograd.Function):
    """Every rank must run the backward pass if any does, whichever gradients it needs."""

    @staticmethod
    def forward(
        ctx: Any, recipe: Recipe, x: Tensor, ids: Tensor, pick_weights: Tensor, *parameters: Any
    ) -> Tensor:
        call, engine = recipe.call, recipe.call.engine
        with engine.running():
            lanes = engine.lanes
            dispatch = call.dispatch(Stage.FORWARD_DISPATCH, lanes, Rows(x, ids, pick_weights))
            combine = call.combine(Stage.FORWARD_COMBINE, lanes, x)
            weights = experts.Weights(*parameters, activation=recipe.activation)  # type: ignore[misc]
            work = recipe.path.forward(weights, batch_of(call.plan, dispatch.rows.x), lanes.compute)

            def compute(chunk: int) -> None:
                dispatch.collect(chunk)
                rows = dispatch.rows[call.plan.chunks[chunk].rows]
                assert rows.ids is not None and rows.weights is not None
                work.run(chunk, rows.ids, rows.weights, combine.reserve(chunk).x)
                combine.offer(chunk)

            execute(
                engine.schedule(),
                lanes,
                {
                    Phase.DISPATCH: dispatch.move,
                    Phase.EXPERTS: compute,
                    Phase.COMBINE: combine.move,
                },
            )
        ctx.recipe = recipe
        ctx.save_for_backward(dispatch.rows.x, *parameters, *work.saved)
        return combine.result.x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recipe: Recipe = ctx.recipe
        call, engine = recipe.call, recipe.call.engine
        # Before anything is announced: under activation checkpointing this runs a forward pass.
        x, gate_up, down, gate_up_bias, down_bias, *saved = ctx.saved_tensors
        weights = experts.Weights(gate_up, down, gate_up_bias, down_bias, recipe.activation)
        wanted = ctx.needs_input_grad[4:]
        with engine.running():
            lanes = engine.lanes
            dispatch = call.dispatch(Stage.BACKWARD_DISPATCH, lanes, Rows(dense(grad)))
            combine = call.combine(Stage.BACKWARD_COMBINE, lanes, grad)
            work = recipe.path.backward(
                weights, batch_of(call.plan, x), lanes.compute, saved, dispatch.rows.x, wanted
            )

            def compute(chunk: int) -> None:
                dispatch.collect(chunk)
                out = combine.reserve(chunk)
                assert out.weights is not None
                work.run(chunk, out.x, out.weights)
                combine.offer(chunk)

            execute(
                engine.schedule(weight_grads=any(wanted)),
                lanes,
                {
                    Phase.DISPATCH: dispatch.move,
                    Phase.EXPERTS: compute,
                    Phase.COMBINE: combine.move,
                    Phase.WEIGHT_GRADS: lambda: work.weight_grads(recipe.grad_scale),
                },
            )
        return None, combine.result.x, None, combine.result.weights, *work.grads
