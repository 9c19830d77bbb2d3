"""Dispatch, experts and combine as one autograd function, so that a schedule can overlap them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from overlap import experts
from overlap.a2a import Plan, Rows
from overlap.cuda import aligned
from overlap.runtime.engine import Call, refuse_second_derivative
from overlap.runtime.passes import Pass
from overlap.runtime.quantized import CallWeights
from overlap.runtime.shared_expert import SharedBackward, SharedForward

#: A set of experts is four arguments, as in `Weights.tensors`.
_WEIGHTS = 4


@dataclass(frozen=True)
class Recipe:
    """What the function needs beside its tensors."""

    call: Call
    path: experts.Path
    #: None if there is no shared expert.
    shared_path: experts.Path | None
    gate: experts.Activation
    #: What the routed experts' gradients are multiplied by.
    grad_scale: float
    #: None unless the routed experts run in FP8.
    quantized: CallWeights | None

    def weights(self, tensors: Any) -> experts.Weights:
        """Put a set of experts together again."""
        gate_up, down, gate_up_bias, down_bias = tensors
        return experts.Weights(gate_up, down, gate_up_bias, down_bias, self.gate)


def batch_of(plan: Plan, x: Tensor) -> experts.Batch:
    """The received rows `x`, as the experts see them."""
    chunks = plan.chunks
    return experts.Batch(
        x, plan.top_k, [c.rows for c in chunks], [c.picks for c in chunks], plan.room
    )


class ExpertParallel(torch.autograd.Function):
    """Every rank must run the backward pass if any does, whichever gradients it needs.

    `parameters` are the routed experts', then the shared expert's if there is one.
    """

    @staticmethod
    def forward(
        ctx: Any, recipe: Recipe, x: Tensor, ids: Tensor, pick_weights: Tensor, *parameters: Any
    ) -> Tensor:
        with recipe.call.engine.running():
            this = Pass(recipe.call, Rows(x, ids, pick_weights), backward=False)
            batch, stream = batch_of(recipe.call.plan, this.rows.x), this.lanes.compute
            weights = recipe.weights(parameters[:_WEIGHTS])
            if recipe.quantized:
                weights = replace(weights, quantized=recipe.quantized.tensors)
            routed = recipe.path.forward(weights, batch, stream)
            shared = None
            if recipe.shared_path:
                weights = recipe.weights(parameters[_WEIGHTS:])
                shared = SharedForward(recipe.shared_path, weights, x, ids, stream)

            def compute(chunk: int, out: Rows) -> None:
                rows = this.rows[batch.chunks[chunk]]
                assert rows.ids is not None and rows.weights is not None
                routed.run(chunk, rows.ids, rows.weights, out.x)

            y = this.run(compute, shared.run if shared else None).x

        if recipe.quantized:  # of the matrices, backward then needs only the shapes
            shapes = (matrix.new_empty(()).expand(matrix.shape) for matrix in parameters[:2])
            parameters = (*shapes, *parameters[2:])
            recipe = replace(recipe, quantized=recipe.quantized._replace(tensors=()))
        # Unlike saved tensors, attributes last for as long as somebody keeps the loss.
        ctx.recipe, ctx.counts = recipe, (len(parameters), len(routed.saved))
        ctx.save_for_backward(
            batch.x, *parameters, *routed.saved, *(shared.saved if shared else ())
        )
        return y.add_(shared.out) if shared else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        recipe: Recipe = ctx.recipe
        # Before anything is announced: under activation checkpointing this runs a forward pass.
        x, *rest = ctx.saved_tensors
        parameters, rest = rest[: ctx.counts[0]], rest[ctx.counts[0] :]
        saved, shared_saved = rest[: ctx.counts[1]], rest[ctx.counts[1] :]
        grad, wanted = aligned(grad), ctx.needs_input_grad[4:]
        with recipe.call.engine.running():
            if recipe.quantized:
                recipe.quantized.restore()
            this = Pass(recipe.call, Rows(grad), backward=True)
            stream = this.lanes.compute
            routed = recipe.path.backward(
                recipe.weights(parameters[:_WEIGHTS]),
                batch_of(recipe.call.plan, x),
                stream,
                saved,
                this.rows.x,
                wanted[:_WEIGHTS],
            )
            shared = None
            if recipe.shared_path:
                weights = recipe.weights(parameters[_WEIGHTS:])
                shared = SharedBackward(
                    recipe.shared_path, weights, shared_saved, grad, wanted[_WEIGHTS:], stream
                )

            def compute(chunk: int, out: Rows) -> None:
                assert out.weights is not None
                routed.run(chunk, out.x, out.weights)

            weight_grads = partial(routed.weight_grads, recipe.grad_scale)
            result = this.run(
                compute,
                shared.run if shared else None,
                weight_grads if any(wanted[:_WEIGHTS]) else None,
            )

        grad_x, grads = result.x, routed.grads
        if shared:
            grad_x, grads = grad_x.add_(shared.grad_x), [*grads, *shared.grads]
        return None, grad_x, None, result.weights, *grads
