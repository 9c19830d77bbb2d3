"""Dispatch, experts and combine as one autograd function, so that a schedule can overlap them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from overlap.a2a import Kind, Rows
from overlap.cuda import aligned
from overlap.experts import AnyActivation, Split, Weights
from overlap.experts.few_tokens import FewTokensForward
from overlap.runtime import levelled, shared_expert
from overlap.runtime.engine import refuse_second_derivative
from overlap.runtime.inputs import InputWatch
from overlap.runtime.layer_passes import BackwardPass, ForwardPass
from overlap.runtime.passes import Call
from overlap.runtime.quantized import CallWeights
from overlap.runtime.spec import LayerSpec
from overlap.runtime.totals import total_of


class Layer(NamedTuple):
    """What the function needs beside its tensors."""

    spec: LayerSpec
    #: Its number in the call headers.
    number: int
    activation: AnyActivation
    #: Whether a backward pass can follow.
    needs_grad: bool
    #: None unless the routed experts run in FP8.
    quantized: CallWeights | None
    inputs: InputWatch
    #: For each of the two matrices, the parameter that it was taken from, or None.
    masters: Sequence[nn.Parameter | None] = (None, None)


def _forward(
    layer: Layer,
    tokens: Rows,
    weights: Weights,
    shared: Weights | None,
    x: Tensor,
    again: bool = False,
) -> tuple[Call, ForwardPass]:
    spec = layer.spec
    call = Call.begin(
        spec.engine, tokens, spec.row, layer=layer.number, experts=spec.num_experts,
        grad=layer.needs_grad, sizes=spec.sizes, by_expert=spec.path.forward.wants_counts,
        few_picks=spec.few_picks, repeatable=spec.few_picks >= 0, again=again,
        levelling=levelled.levelling(spec, weights) if spec.spare else None,
    )  # fmt: skip
    assert tokens.ids is not None
    kind, routed = ForwardPass, spec.path.forward
    if call.handle.placement:
        kind = levelled.LevelledForward
    elif not layer.needs_grad and call.handle.most_tokens <= spec.few_tokens:
        routed = FewTokensForward
    this = kind(spec, routed, weights, shared, x, tokens.ids)
    this.run(call, Kind.PLAN, tokens, spec.row)
    return call, this


class ExpertParallel(torch.autograd.Function):
    """Every rank must run the backward pass if any does, whichever gradients it needs.

    `parameters` are the routed experts', then the shared expert's if there is one.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: Layer, x: Tensor, ids: Tensor, pick_weights: Tensor, *parameters: Any
    ) -> Tensor:
        spec, quantized = layer.spec, layer.quantized
        weights = Weights.of(
            parameters[: spec.tensors], layer.activation, quantized.tensors if quantized else ()
        )
        shared = (
            Weights.of(parameters[spec.tensors :], layer.activation) if spec.shared_path else None
        )
        with spec.engine.running():
            tokens = Rows(spec.codec.encode(x), ids, pick_weights)
            call, this = _forward(layer, tokens, weights, shared, x)
            if call.handle.overflowed:  # the forecast now knows this call
                del call, this
                with spec.engine.interleaver.holding_turn():  # other expert groups do not repeat
                    call, this = _forward(layer, tokens, weights, shared, x, again=True)
                assert not call.handle.overflowed

        y = this.exchange.sums.x
        if this.shared is not None:
            y.add_(this.shared.out.own)
        if not layer.needs_grad:
            return y
        if quantized:  # of the matrices, backward then needs only the shapes
            shapes = (matrix.new_empty(()).expand(matrix.shape) for matrix in parameters[:2])
            parameters = (*shapes, *parameters[2:])
            layer = layer._replace(quantized=quantized._replace(tensors=()))
        # Unlike saved tensors, attributes last for as long as somebody keeps the loss.
        batch, (own, received), saved = this.kept()
        ctx.layer, ctx.call, ctx.sizes = layer, call, (this.shape, batch, len(saved))
        for_shared = () if this.shared is None else (x, *this.shared.saved)
        ctx.watched = None
        if own is x and received is not None and layer.inputs.copies:
            own, ctx.watched = x.clone(), layer.inputs.watch(x)
        # Activation checkpointing compares shapes, and so refuses a recomputation in other chunks.
        cut = None if received is None else ids.new_empty((0, len(batch.bounds), batch.bounds[1]))
        ctx.save_for_backward(own, received, *parameters, *saved, *for_shared, cut)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        layer: Layer = ctx.layer
        spec, (shape, batch, routed_count) = layer.spec, ctx.sizes
        grad, wanted = aligned(grad), ctx.needs_input_grad[4:]
        if ctx.watched:
            layer.inputs.judge(*ctx.watched)
        # Before anything is announced: under activation checkpointing this runs a forward pass.
        own, received, *rest, _ = ctx.saved_tensors
        parameters, rest = rest[: len(wanted)], rest[len(wanted) :]
        with spec.engine.running():
            if layer.quantized:
                layer.quantized.restore()
            shared = None
            if spec.shared_path:
                x, *saved = rest[routed_count:]
                weights = Weights.of(parameters[spec.tensors :], layer.activation)
                shared = shared_expert.backward(
                    spec.shared_path, weights, x, saved, grad, wanted[spec.tensors :]
                )
            # A total is contiguous, but a transposed matrix's gradient is written transposed.
            each = zip(layer.masters, parameters, wanted, shape.form.transposed, strict=False)
            totals = [
                total_of(master, matrix) if want and master is not None and not turned else None
                for master, matrix, want, turned in each
            ]
            kind: type[BackwardPass] = BackwardPass
            if placement := ctx.call.handle.placement:
                kind = levelled.IdleSlotsBackward if placement.idle else levelled.LevelledBackward
            this = kind(
                spec, shape, batch, Weights.of(parameters[:spec.tensors], layer.activation),
                Split(own, received), rest[:routed_count], wanted[:spec.tensors], shared, totals,
            )  # fmt: skip
            this.run(ctx.call, Kind.BACKWARD_DISPATCH, Rows(spec.codec.encode(grad)), spec.grad_row)

        sums, grads = this.exchange.sums, this.routed.returned()
        if shared is not None:
            sums.x.add_(shared.grad_x.own)
            grads = [*grads, *shared.grads]
        return None, sums.x, None, sums.weights, *grads
