"""The passes of a call with spare experts: a layer's own, with the copies' traffic beside them."""

import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from overlap.a2a import CopyExchange, CopyLowering, Exchange, Levelling, Lowering, Placement
from overlap.cuda import FRAME, Plan, aligned
from overlap.experts import Copies, Shape, Weights
from overlap.runtime.layer_passes import BackwardPass, ForwardPass, LayerPass
from overlap.runtime.spec import LayerSpec
from overlap.schedulers import Phase, Step


@lru_cache(maxsize=256)
def _form(*traits: object) -> int:
    return zlib.crc32(repr(traits).encode())


def levelling(spec: LayerSpec, weights: Weights) -> Levelling:
    """What a call asks of the spare slots. A copy is trained only if its holder trains the like."""
    trained = tuple([tensor is not None and tensor.requires_grad for tensor in weights.tensors()])
    form = _form(spec.sizes, spec.form, trained)
    return Levelling(spec.spare, spec.engine.automatic.least_picks_of_a_copy(), form)


def _turned(tensors: Sequence[Tensor | None], transposed: Sequence[bool]) -> list[Tensor | None]:
    """Between a pass's tensors, whose first two are its matrices, and the same as they lie."""
    matrices = zip(tensors, transposed, strict=False)
    return [*(m.mT if turns and m is not None else m for m, turns in matrices), *tensors[2:]]


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _in_place_of(tensors: Sequence[Tensor | None], others: Sequence[Tensor]) -> list[Tensor | None]:
    """The reverse of `_present`."""
    rest = iter(others)
    return [None if tensor is None else next(rest) for tensor in tensors]


class _Levelled(LayerPass):
    """`copies` is what its experts get of the `lending`."""

    levelled = True
    lending: CopyExchange
    _copying: CopyLowering

    def _lend(self, placement: Placement, read: Weights, grads: Sequence[Tensor | None]) -> None:
        """`read` is what the copies need, and `grads` have the shapes of those that return."""
        exchange, transposed = self.exchange, self.spec.form.transposed
        weights = _turned([*read.tensors(), *read.quantized], transposed)
        grads = _turned(grads, transposed)
        self.lending = lending = CopyExchange(
            placement, exchange.header, exchange.spec.channel,
            [aligned(tensor) for tensor in _present(weights)],
            tuple([(grad.dtype, grad.shape[1:]) for grad in _present(grads)]),
        )  # fmt: skip
        slots: Any = _turned(_in_place_of(weights, lending.weight_slots.tensors), transposed)
        grad_slots = lending.grad_slots.tensors if lending.grad_slots else ()
        self.copies = Copies(
            Weights.of(slots[:4], read.activation, tuple(slots[4:])),
            _turned(_in_place_of(grads, grad_slots), transposed),
        )
        self.spare, self.key = placement.sizes.slots, (self.key, placement.sizes)

    def _allocate(self, send_again: Callable[[], None]) -> None:
        def send_all_again() -> None:
            self.lending.take_back()
            send_again()

        super()._allocate(send_all_again)

    def close(self) -> None:
        self.lending.placement.finish(self.lending.channel)

    def lower_step(self, moving: Lowering, plan: Plan, step: Step) -> int:
        if (step.phase, step.chunk) == (Phase.DISPATCH, 0):
            self._copying = CopyLowering(self.lending, self.exchange.lanes, FRAME.lending)
            self._copying.begin(plan)
        if step.phase is Phase.COPY_WEIGHTS:
            self._copying.send(plan)
            return 0
        waiting = super().lower_step(moving, plan, step)
        if (step.phase, step.chunk) == (Phase.COMBINE, 0) and not self.weight_grads:
            self._copying.end(plan)
        return waiting

    def await_copies(self, plan: Plan) -> Callable[[], None]:
        return partial(self._copying.acquire, plan)


class LevelledForward(_Levelled, ForwardPass):
    """The weights go out."""

    def open(self, placement: Placement) -> None:
        self._lend(placement, self._kind.reads(self._weights), [None] * 4)


class IdleSlotsBackward(BackwardPass):
    """No copy was made, so the slots are only a part of the experts' numbering."""

    idle_slots = True

    def __init__(self, spec: LayerSpec, shape: Shape, *rest: Any) -> None:
        super().__init__(spec, shape._replace(idle_slots=True), *rest)
        self.spare = shape.spare


class LevelledBackward(_Levelled, BackwardPass):
    """The weights go out again, since other layers have used the slots, and gradients return."""

    def open(self, placement: Placement) -> None:
        tensors = zip(self._weights.tensors(), self._wanted, strict=True)
        read = self.spec.path.backward.reads(self._weights, self._saved)
        self._lend(placement, read, [tensor if want else None for tensor, want in tensors])

    def allocate(self, last: Exchange) -> None:
        super().allocate(last)
        if self.weight_grads:
            self.lending.add_to(_present(_turned(self.routed.grads, self.spec.form.transposed)))

    def lower_step(self, moving: Lowering, plan: Plan, step: Step) -> int:
        if (projection := step.projection) is None:
            return super().lower_step(moving, plan, step)
        # The matrices come first, and then their biases.
        wanted = tuple([want and at % 2 == projection for at, want in enumerate(self._wanted)])
        if step.phase is Phase.WEIGHT_GRADS:
            if any(wanted):
                self.lower_weight_grads(plan, self.exchange.lanes.compute, FRAME, wanted)
            self._copying.publish(plan, projection)
        else:
            numbers = [sum(self._wanted[:at]) for at, want in enumerate(wanted) if want]
            self._copying.collect(plan, projection, numbers)
        return 0
