"""The fused kernels put together into a forward and a backward pass. Shapes are as in `base`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from overlap.cuda import Plan, Stream, plus
from overlap.experts.base import Backward, Batch, Forward, Shape
from overlap.experts.hopper import kernels, workspace
from overlap.experts.hopper.kernels import Sorted, both, gathering, gemm
from overlap.experts.hopper.tensor_maps import BOX, matrices, windows

_DOT_COLUMNS = 128


def dot_parts(shape: Shape) -> int:
    """Into how many partial sums a routing weight's gradient is cut."""
    return -(-shape.intermediate // _DOT_COLUMNS)


def sum_gradients(plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
    """The end of a backward pass's chunk."""
    kernels.sum_picks(
        plan, stream, shape, this, chunk, this.grad_x,
        dots=this.dots, parts=dot_parts(shape), grad_weights=both(this.grad_pick_weights),
    )  # fmt: skip


def _weights(shape: Shape, weights: Any) -> tuple[Any, Any]:
    count, hidden, width = shape.experts, shape.hidden, shape.intermediate
    return (
        matrices(weights.gate_up, count, 2 * width, 2 * hidden),
        matrices(weights.down, count, hidden, 2 * width),
    )


def _kept(shape: Shape, batch: Batch) -> Sequence[int]:
    """The pre-activation comes last, so that less room only cuts the end off."""
    preactivation = 4 * batch.picks * shape.intermediate
    return workspace.layout(*kernels.sorted_bytes(shape, batch), preactivation)


def find_kept(this: Backward) -> tuple[int, Sorted]:
    """The pre-activation and the sort, wherever the forward pass's first saved tensor is now."""
    *picks, preactivation = workspace.addresses(this.saved[0], _kept(this.shape, this.batch))
    return preactivation, Sorted(*picks)


class _Extensible:
    """Where `passes_lora` joins in."""

    @classmethod
    def _before(
        cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int, product: str
    ) -> dict[str, Any]:
        """Add what has to run just before a chunk's product, and give more of its fields."""
        return {}


class HopperForward(_Extensible, Forward):
    """Keeps the pre-activation [P, 2I] and the sort, and nothing else."""

    wants_counts = False
    tile = 256

    def allocate(self) -> None:
        shape, batch, like = self.shape, self.batch, self.weights.down
        kept, (*picks, self.preactivation) = workspace.allocate(like, _kept(shape, batch))
        self.sorted, self.saved = Sorted(*picks), (kept, *self.weights.quantized)
        scratch = workspace.layout(
            4 * kernels.SORT_BLOCKS * shape.experts,
            batch.picks * self._activation_bytes(),
            2 * batch.chunk_picks * shape.hidden,
        )
        self._scratch, (self.tallies, self.activation, self.results) = workspace.allocate(
            like, scratch
        )

    def saved_for(self, batch: Batch) -> tuple[Tensor, ...]:
        return self.saved[0][: _kept(self.shape, batch)[-1]], *self.saved[1:]

    def _activation_bytes(self) -> int:
        return 2 * self.shape.intermediate

    @classmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        kernels.sort(plan, stream, shape, this, chunk)
        cls._multiply(plan, stream, shape, this, chunk)
        kernels.sum_picks(plan, stream, shape, this, chunk, this.out)

    @classmethod
    def _multiply(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        """Fill `preactivation` and `results`."""
        hidden, width, (gate_up, down) = (
            shape.hidden,
            shape.intermediate,
            _weights(shape, this.weights),
        )
        product = partial(gemm, plan, stream, shape, picks=this.sorted, chunk=chunk, tile=cls.tile)
        before = partial(cls._before, plan, stream, shape, this, chunk)
        product(
            "Up", **gathering(this.x, this.batch, this.sorted, 2 * hidden), b=gate_up,
            n=width, k=hidden, out=this.preactivation, activation=this.activation, **before("Up"),
        )  # fmt: skip
        product(
            "Down", a=matrices(this.activation, 1, this.batch.picks, 2 * width), b=down,
            n=hidden, k=width, out=this.results, out_of_chunk=True, **before("Down"),
        )  # fmt: skip


class HopperBackward(_Extensible, Backward):
    """Holds the gate's gradient and the activation of every chunk until the weight gradients."""

    tile = 256

    def _needs_activation(self) -> bool:
        return self.grad_down is not None

    def allocate(self) -> None:
        shape, batch, for_down = self.shape, self.batch, self._needs_activation()
        self.preactivation, self.sorted = find_kept(self)
        row_bytes, rows = 2 * shape.intermediate, BOX + batch.picks  # see `windows`
        scratch = workspace.layout(
            2 * rows * row_bytes,
            for_down * rows * row_bytes,
            2 * batch.chunk_picks * shape.hidden,
            4 * batch.picks * dot_parts(shape),
        )
        self._scratch, (self.gate_grad, self.padded_activation, self.results, self.dots) = (
            workspace.allocate(self.weights.down, scratch)
        )
        self.activation = self.padded_activation + BOX * row_bytes if for_down else 0

    @classmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        hidden, width, (gate_up, down) = (
            shape.hidden,
            shape.intermediate,
            _weights(shape, this.weights),
        )
        product = partial(gemm, plan, stream, shape, picks=this.sorted, chunk=chunk, tile=cls.tile)
        before = partial(cls._before, plan, stream, shape, this, chunk)
        gate_grad = plus(this.gate_grad, BOX * 4 * width)
        product(
            "GateGrad", **gathering(this.grad, this.batch, this.sorted, 2 * hidden), b=down,
            n=width, k=hidden, preactivation=this.preactivation, out=gate_grad, dots=this.dots,
            activation=this.activation, **before("GateGrad"),
        )  # fmt: skip
        product(
            "InputGrad", a=matrices(gate_grad, 1, this.batch.picks, 4 * width), b=gate_up,
            n=hidden, k=2 * width, out=this.results, out_of_chunk=True, **before("InputGrad"),
        )  # fmt: skip
        sum_gradients(plan, stream, shape, this, chunk)

    @classmethod
    def lower_weight_grads(
        cls,
        plan: Plan,
        stream: Stream,
        shape: Shape,
        this: Any,
        wanted: Sequence[bool],
        scale: float,
    ) -> None:
        products = (
            ("UpGrad", this.x, this.gate_grad, 2 * shape.intermediate, this.grad_gate_up),
            ("DownGrad", this.grad, this.padded_activation, shape.intermediate, this.grad_down),
        )
        for number, (product, rows, wide, width, out) in enumerate(products):
            if wanted[number]:
                gemm(
                    plan, stream, shape, product, this.sorted, None, cls.tile,
                    **gathering(rows, this.batch, this.sorted, 2 * shape.hidden),
                    b=windows(wide, this.batch.picks, 2 * width), m=shape.hidden, n=width,
                    out=out, scale=scale, adds=this.adds[number],
                )  # fmt: skip


class NarrowForward(HopperForward):
    """Twice as many tiles, for work that would leave SMs idle. The results have the same bits."""

    tile = 128


class NarrowBackward(HopperBackward):
    """The same."""

    tile = 128
