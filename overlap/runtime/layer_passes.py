"""The forward and the backward pass of a layer: the experts, between dispatch and combine."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from overlap import experts
from overlap.a2a import Exchange, Spec
from overlap.cuda import Plan, Stream
from overlap.experts import Batch, Copies, Shape, Split, Weights
from overlap.runtime import shared_expert
from overlap.runtime.codec import room_for
from overlap.runtime.passes import Pass
from overlap.runtime.spec import LayerSpec
from overlap.schedulers import Phase


def shape_and_batch(spec: LayerSpec, last: Exchange, spare: int) -> tuple[Shape, Batch]:
    """A call, as its experts see it."""
    handle, arrivals = last.handle, last.handle.arrivals
    batch = Batch(
        handle.tokens, handle.bounds, handle.starts,
        handle.rows, max(1, handle.picks), max(1, handle.chunk_picks),
        arrivals and arrivals.starts, arrivals and arrivals.by_expert, handle.all_tokens,
    )  # fmt: skip
    return _shape(spec, last.spec, spare), batch


def _shape(spec: LayerSpec, route: Spec, spare: int) -> Shape:
    """The part of that which is known before the counts are."""
    sizes = spec.sizes
    count = sizes.local_experts + spare
    hop_ranks, transport = route.experts // count, spec.engine.transport
    return Shape(
        spec.dtype, count, sizes.hidden, sizes.intermediate, sizes.top_k,
        transport.last_rank * count, route.chunks, route.pieces_each,
        transport.ranks > 1, -(-route.tokens * min(sizes.top_k, hop_ranks) // route.chunks),
        spec.form, spare,
    )  # fmt: skip


class LayerPass(Pass):
    """`arrived` is the rows as they came, and `taken` the same as the experts take them."""

    spec: LayerSpec
    batch: Batch
    routed: Any
    shared: Any = None
    #: The spare slots of this call, and their tensors.
    spare = 0
    copies: Copies | None = None
    idle_slots = False

    def await_copies(self, plan: Plan) -> Callable[[], None]:
        """`Shape.await_copies`."""
        return lambda: None

    def _take_rows(self, last: Exchange) -> None:
        own, received, how = last.tokens.x, last.received, self.spec.conversion
        self.arrived = self.taken = Split(own, None if received is None else received.x)
        if how is not None:
            rows = None if received is None else room_for(how, own, self.batch.rows)
            self.taken = Split(room_for(how, own, len(own)), rows)

    def _lower_experts(self, kind: Any, plan: Plan, stream: Stream, this: Any, chunk: int) -> None:
        shape, how = _shape(self.spec, self.exchange.last.spec, self.spare), self.spec.conversion
        if how is not None:
            experts.lower_convert(
                plan, stream, how, shape, this.batch, this.arrived, this.taken, chunk
            )
        # Only now, since the plan may keep the conversion's shape, and must keep no call's tensors.
        shape = shape._replace(await_copies=self.await_copies(plan), idle_slots=self.idle_slots)
        kind.lower(plan, stream, shape, this.routed, chunk)


class ForwardPass(LayerPass):
    """Its backward pass needs what is `kept`, and `shared.saved`."""

    def __init__(
        self,
        spec: LayerSpec,
        routed: type[experts.Forward],
        weights: Weights,
        shared: Weights | None,
        x: Tensor,
        ids: Tensor,
    ) -> None:
        self.spec, self.key = spec, (spec, routed)
        self._kind, self._weights = routed, weights
        if shared is not None and spec.shared_path is not None:
            self.shared_expert = True
            self.shared = shared_expert.forward(spec.shared_path, shared, x, ids)
            self.key = (spec, routed, self.shared.shape)

    def allocate(self, last: Exchange) -> None:
        self.shape, self.batch = shape_and_batch(self.spec, last, self.spare)
        self._take_rows(last)
        own, received, results = last.tokens, last.received, last.results
        assert own.ids is not None and own.weights is not None
        self.routed = self._kind(
            self.shape, self._weights, self.batch, self.taken,
            Split(own.ids, None if received is None else received.ids),
            Split(own.weights, None if received is None else received.weights),
            Split(last.sums.x, None if results is None else results.x), self.copies,
        )  # fmt: skip

    def kept(self) -> tuple[Batch, Split, tuple[Tensor, ...]]:
        """The batch, the rows and the experts' tensors for backward, cut to the call's need."""
        last, (own, received) = self.exchange.last, self.taken
        if last.handle.forecast is None or received is None:
            return self.batch, self.taken, self.routed.saved
        _, batch = shape_and_batch(self.spec, last, self.spare)
        return batch, Split(own, received[: batch.rows]), self.routed.saved_for(batch)

    def lower_chunk(self, plan: Plan, stream: Stream, this: Any, chunk: int) -> None:
        self._lower_experts(self._kind, plan, stream, this, chunk)

    def lower_whole(self, plan: Plan, stream: Stream, this: Any, phase: Phase) -> None:
        self.shared.lower(plan, stream, self.shared.shape, this.shared, 0)


class BackwardPass(LayerPass):
    """`wanted` says which of the routed experts' tensors need a gradient; `totals` is theirs."""

    def __init__(
        self,
        spec: LayerSpec,
        shape: Shape,
        batch: Batch,
        weights: Weights,
        x: Split,
        saved: Sequence[Tensor],
        wanted: tuple[bool, ...],
        shared: experts.Backward | None,
        totals: Sequence[Tensor | None],
    ) -> None:
        self.spec, self.shape, self.batch, self.shared = spec, shape, batch, shared
        self._weights, self._x, self._saved, self._wanted = weights, x, saved, wanted
        self._totals = totals
        self.shared_expert, self.weight_grads = shared is not None, any(wanted)
        self.key = (spec, wanted, shared and (shared.shape, shared_expert.wanted_of(shared)))

    def allocate(self, last: Exchange) -> None:
        self._take_rows(last)
        sums, results = last.sums, last.results
        assert sums.weights is not None
        self.routed = self.spec.path.backward(
            self.shape, self._weights, self.batch, self._saved, self._x, self.taken,
            Split(sums.x, None if results is None else results.x),
            Split(sums.weights, None if results is None else results.weights),
            self._wanted, self._totals, self.copies,
        )  # fmt: skip

    def lower_chunk(self, plan: Plan, stream: Stream, this: Any, chunk: int) -> None:
        self._lower_experts(self.spec.path.backward, plan, stream, this, chunk)

    def lower_whole(self, plan: Plan, stream: Stream, this: Any, phase: Phase) -> None:
        if phase is Phase.SHARED_EXPERT:
            shared_expert.lower_backward(plan, stream, self.shared, this.shared)
        else:
            self.lower_weight_grads(plan, stream, this, self._wanted)

    def lower_weight_grads(
        self, plan: Plan, stream: Stream, this: Any, wanted: Sequence[bool]
    ) -> None:
        """Add some of the routed experts'."""
        self.spec.path.backward.lower_weight_grads(
            plan, stream, self.shape, this.routed, wanted, self.spec.grad_scale
        )
