"""The fused kernels put together into a forward and a backward pass. Shapes are as in `base`.

    product     out            A                 B               sums over
    Up          [P, 2I]        x, gathered       gate_up         H
    Down        [P, H]         activation        down            I
    GateGrad    [P, 2I]        grad, gathered    down            H
    InputGrad   [P, H]         gate gradient     gate_up         2I
    DownGrad    [E, H, I]      grad, gathered    activation      picks
    UpGrad      [E, 2I, H]     x, gathered       gate gradient   picks

Up also writes the activation. GateGrad takes its product back through the activation. For a matrix
that lies as [E, in, out], the last two change places. Each kind of GPU brings its own `Products`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from overlap.cuda import Plan, Stream, plus
from overlap.experts.base import Backward, Bank, Batch, Forward, Shape, banks
from overlap.experts.fused import kernels, workspace
from overlap.experts.fused.kernels import Sorted, both, gathering

#: GateGrad leaves a partial sum of each routing weight's gradient for so many columns.
DOT_COLUMNS = 128


def dot_parts(shape: Shape) -> int:
    """Into how many partial sums a routing weight's gradient is cut."""
    return -(-shape.intermediate // DOT_COLUMNS)


def sum_gradients(plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
    """The end of a backward pass's chunk."""
    kernels.sum_picks(
        plan, stream, shape, this, chunk, this.grad_x,
        place_of=this.sorted.place_of, first_pick=kernels.offsets_of(this.sorted, shape, chunk),
        dots=this.dots, parts=dot_parts(shape), grad_weights=both(this.grad_pick_weights),
    )  # fmt: skip


def _grad_rows(shape: Shape, this: Any) -> dict[str, Any]:
    """The fields of a bias's job that reads the gradient of each pick's result."""
    rows = {"rows": both(this.grad), "row_of": this.sorted.row_of, "tokens": this.batch.tokens}
    return {**rows, "width": shape.hidden}


def _kept(shape: Shape, batch: Batch) -> Sequence[int]:
    """The pre-activation comes last, so that less room only cuts the end off."""
    preactivation = 2 * batch.picks * shape.outputs
    return workspace.layout(*kernels.sorted_bytes(shape, batch), preactivation)


def find_kept(this: Backward) -> tuple[int, Sorted]:
    """The pre-activation and the sort, wherever the forward pass's first saved tensor is now."""
    *picks, preactivation = workspace.addresses(this.saved[0], _kept(this.shape, this.batch))
    return preactivation, Sorted(*picks)


class Products(ABC):
    """The GEMMs. A is `a`, which has a row for each pick, or else is given by `gathering`."""

    #: How many unused rows the `b` of a weight gradient has before its first pick's.
    spare_rows: ClassVar[int] = 0

    @classmethod
    @abstractmethod
    def _product(
        cls,
        plan: Plan,
        stream: Stream,
        shape: Shape,
        this: Any,
        chunk: int,
        product: str,
        bank: Bank,
        **fields: Any,
    ) -> None:
        """Add one of the four that multiply a chunk's picks by a bank's matrices."""

    @classmethod
    @abstractmethod
    def _weight_grad(
        cls,
        plan: Plan,
        stream: Stream,
        shape: Shape,
        this: Any,
        product: str,
        bank: Bank,
        **fields: Any,
    ) -> None:
        """Add one of the two that sum over the picks of all chunks."""


class FusedForward(Products, Forward):
    """Keeps the pre-activation [P, 2I] and the sort, and nothing else."""

    wants_counts = False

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
        kernels.sum_picks(plan, stream, shape, this, chunk, this.out, place_of=this.sorted.place_of)

    @classmethod
    def _multiply(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        """Fill `preactivation` and `results`."""
        hidden, width = shape.hidden, shape.intermediate
        product = partial(cls._product, plan, stream, shape, this, chunk)
        first, second = shape.form.biased
        for bank in banks(shape, this):
            weights = bank.tensors.weights
            product(
                "Up", bank, **gathering(this.x, this.batch, this.sorted, 2 * hidden),
                n=width, k=hidden, bias=weights.gate_up_bias if first else None,
                out=this.preactivation, activation=this.activation,
            )  # fmt: skip
            product(
                "Down", bank, a=this.activation, n=hidden, k=width,
                bias=weights.down_bias if second else None, out=this.results, out_of_chunk=True,
            )  # fmt: skip


class FusedBackward(Products, Backward):
    """Holds the gate's gradient and the activation of every chunk until the weight gradients."""

    def _needs_activation(self) -> bool:
        return self.grad_down is not None

    def allocate(self) -> None:
        shape, batch, for_down = self.shape, self.batch, self._needs_activation()
        self.preactivation, self.sorted = find_kept(self)
        if True in shape.form.transposed:  # a hook that offloads them may not keep their strides
            pairs = zip(self.weights[:2], shape.form.transposed, strict=True)
            gate_up, down = (one.mT.contiguous().mT if was else one for one, was in pairs)
            self.weights = self.weights._replace(gate_up=gate_up, down=down)
        row_bytes, rows = 2 * shape.intermediate, self.spare_rows + batch.picks
        scratch = workspace.layout(
            2 * rows * shape.outputs,
            for_down * rows * row_bytes,
            2 * batch.chunk_picks * shape.hidden,
            4 * batch.picks * dot_parts(shape),
        )
        self._scratch, (self.gate_grad, self.padded_activation, self.results, self.dots) = (
            workspace.allocate(self.weights.down, scratch)
        )
        self.activation = self.padded_activation + self.spare_rows * row_bytes if for_down else 0

    @classmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        hidden, width, outputs = shape.hidden, shape.intermediate, shape.outputs
        product = partial(cls._product, plan, stream, shape, this, chunk)
        gate_grad = plus(this.gate_grad, cls.spare_rows * 2 * outputs)
        for bank in banks(shape, this):
            product(
                "GateGrad", bank, **gathering(this.grad, this.batch, this.sorted, 2 * hidden),
                n=width, k=hidden, preactivation=this.preactivation, out=gate_grad, dots=this.dots,
                activation=this.activation,
            )  # fmt: skip
            if shape.form.biased[1]:
                kernels.biases(
                    plan, stream, shape, "Dots", this.sorted, chunk, bank,
                    **_grad_rows(shape, this), bias=bank.tensors.weights.down_bias,
                    dots=this.dots, parts=dot_parts(shape),
                )  # fmt: skip
            product(
                "InputGrad", bank, a=gate_grad, n=hidden, k=outputs, out=this.results,
                out_of_chunk=True,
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
        gate_grad = plus(this.gate_grad, cls.spare_rows * 2 * shape.outputs)
        for bank in banks(shape, this):
            grads = bank.tensors
            operands = (
                (this.x, this.gate_grad, shape.outputs, grads.grad_gate_up),
                (this.grad, this.padded_activation, shape.intermediate, grads.grad_down),
            )
            for number, (rows, wide, width, out) in enumerate(operands):
                if wanted[number]:
                    product = "DownGrad" if number != shape.form.transposed[number] else "UpGrad"
                    cls._weight_grad(
                        plan, stream, shape, this, product, bank,
                        **gathering(rows, this.batch, this.sorted, 2 * shape.hidden), b=wide,
                        m=shape.hidden, n=width, out=out, scale=scale, adds=grads.adds[number],
                    )  # fmt: skip
            sums = partial(
                kernels.biases, plan, stream, shape, "Sums", this.sorted, None, bank, scale=scale
            )
            if wanted[2]:
                sums(rows=(gate_grad, None), width=shape.outputs, out=grads.grad_gate_up_bias)
            if wanted[3]:
                rows = _grad_rows(shape, this)
                sums(**rows, weight_of=this.sorted.weight_of, out=grads.grad_down_bias)
