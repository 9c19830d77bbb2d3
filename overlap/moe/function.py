"""Dispatch, experts and combine as one autograd function, so that a schedule can overlap them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from overlap import experts
from overlap.a2a import Plan, Rows, Stage
from overlap.moe.engine import Call, dense
from overlap.moe.shared_expert import SharedBackward, SharedForward
from overlap.schedulers import Phase, execute

#: A set of experts is four arguments, as in `Weights.tensors`.
_WEIGHTS = 4


@dataclass(frozen=True)
class Recipe:
    """What the function needs beside its tensors."""

    call: Call
    path: experts.Path
    #: None if there is no shared expert.
    shared_path: experts.Path | None
    gate: experts.Gate
    #: What the routed experts' gradients are multiplied by.
    grad_scale: float

    def weights(self, tensors: Any) -> experts.Weights:
        """Put a set of experts together again."""
        gate_up, down, gate_up_bias, down_bias = tensors
        return experts.Weights(gate_up, down, gate_up_bias, down_bias, self.gate)


def batch_of(plan: Plan, x: Tensor) -> experts.Batch:
    """The received rows `x`, as the experts see them."""
    chunks = plan.chunks
    return experts.Batch(x, plan.top_k, [c.rows for c in chunks], [c.picks for c in chunks])


class ExpertParallel(torch.autograd.Function):
    """Every rank must run the backward pass if any does, whichever gradients it needs.

    `parameters` are the routed experts', then the shared expert's if there is one.
    """

    @staticmethod
    def forward(
        ctx: Any, recipe: Recipe, x: Tensor, ids: Tensor, pick_weights: Tensor, *parameters: Any
    ) -> Tensor:
        call, engine = recipe.call, recipe.call.engine
        with engine.running():
            lanes = engine.lanes
            dispatch = call.dispatch(Stage.FORWARD_DISPATCH, lanes, Rows(x, ids, pick_weights))
            combine = call.combine(Stage.FORWARD_COMBINE, lanes, x)
            batch = batch_of(call.plan, dispatch.rows.x)
            routed = recipe.path.forward(
                recipe.weights(parameters[:_WEIGHTS]), batch, lanes.compute
            )

            def compute(chunk: int) -> None:
                dispatch.collect(chunk)
                rows = dispatch.rows[batch.chunks[chunk]]
                assert rows.ids is not None and rows.weights is not None
                routed.run(chunk, rows.ids, rows.weights, combine.reserve(chunk).x)
                combine.offer(chunk)

            work: dict[Phase, Callable[..., None]] = {
                Phase.DISPATCH: dispatch.move,
                Phase.EXPERTS: compute,
                Phase.COMBINE: combine.move,
            }
            shared = None
            if recipe.shared_path:
                weights = recipe.weights(parameters[_WEIGHTS:])
                shared = SharedForward(recipe.shared_path, weights, x, ids, lanes.compute)
                work[Phase.SHARED_EXPERT] = shared.run
            execute(engine.schedule(shared=shared is not None), lanes, work)

        ctx.recipe, ctx.counts = recipe, (len(parameters), len(routed.saved))
        ctx.save_for_backward(
            batch.x, *parameters, *routed.saved, *(shared.saved if shared else ())
        )
        return combine.result.x.add_(shared.out) if shared else combine.result.x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recipe: Recipe = ctx.recipe
        call, engine = recipe.call, recipe.call.engine
        # Before anything is announced: under activation checkpointing this runs a forward pass.
        x, *rest = ctx.saved_tensors
        parameters, rest = rest[: ctx.counts[0]], rest[ctx.counts[0] :]
        saved, shared_saved = rest[: ctx.counts[1]], rest[ctx.counts[1] :]
        grad, wanted = dense(grad), ctx.needs_input_grad[4:]
        with engine.running():
            lanes = engine.lanes
            dispatch = call.dispatch(Stage.BACKWARD_DISPATCH, lanes, Rows(grad))
            combine = call.combine(Stage.BACKWARD_COMBINE, lanes, grad)
            routed = recipe.path.backward(
                recipe.weights(parameters[:_WEIGHTS]),
                batch_of(call.plan, x),
                lanes.compute,
                saved,
                dispatch.rows.x,
                wanted[:_WEIGHTS],
            )

            def compute(chunk: int) -> None:
                dispatch.collect(chunk)
                out = combine.reserve(chunk)
                assert out.weights is not None
                routed.run(chunk, out.x, out.weights)
                combine.offer(chunk)

            work: dict[Phase, Callable[..., None]] = {
                Phase.DISPATCH: dispatch.move,
                Phase.EXPERTS: compute,
                Phase.COMBINE: combine.move,
                Phase.WEIGHT_GRADS: lambda: routed.weight_grads(recipe.grad_scale),
            }
            shared = None
            if recipe.shared_path:
                weights = recipe.weights(parameters[_WEIGHTS:])
                shared = SharedBackward(
                    recipe.shared_path,
                    weights,
                    shared_saved,
                    grad,
                    wanted[_WEIGHTS:],
                    lanes.compute,
                )
                work[Phase.SHARED_EXPERT] = shared.run
            schedule = engine.schedule(
                shared=shared is not None, weight_grads=any(wanted[:_WEIGHTS])
            )
            execute(schedule, lanes, work)

        grad_x, grads = combine.result.x, routed.grads
        if shared:
            grad_x, grads = grad_x.add_(shared.grad_x), [*grads, *shared.grads]
        return None, grad_x, None, combine.result.weights, *grads
