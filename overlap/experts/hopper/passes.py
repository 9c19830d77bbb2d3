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


def _matrices(shape: Shape, weights: Any, projection: int) -> Any:
    """Those of `gate_up` or of `down`, as they lie in memory."""
    sizes = (shape.hidden, shape.intermediate) if projection else (shape.outputs, shape.hidden)
    rows, columns = sizes[::-1] if shape.form.transposed[projection] else sizes
    tensor = weights.down if projection else weights.gate_up
    return matrices(tensor, shape.experts, rows, 2 * columns)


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


class _Products:
    """What both passes do alike."""

    tile = 256

    @classmethod
    def _product(
        cls,
        plan: Plan,
        stream: Stream,
        shape: Shape,
        this: Any,
        chunk: int,
        product: str,
        **fields: Any,
    ) -> None:
        """Add one of the four that multiply a chunk's picks by a projection's matrices."""
        fields |= cls._before(plan, stream, shape, this, chunk, product)
        gemm(
            plan, stream, shape, product, this.sorted, chunk, cls.tile,
            form=kernels.form_defines(product, shape.form),
            b=_matrices(shape, this.weights, kernels.projection_of(product)), **fields,
        )  # fmt: skip

    @classmethod
    def _before(
        cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int, product: str
    ) -> dict[str, Any]:
        """Add what has to run just before a chunk's product, and give more of its fields.

        This is where `passes_lora` joins in.
        """
        return {}


class HopperForward(_Products, Forward):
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
        kernels.sum_picks(plan, stream, shape, this, chunk, this.out)

    @classmethod
    def _multiply(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        """Fill `preactivation` and `results`."""
        hidden, width, weights = shape.hidden, shape.intermediate, this.weights
        product = partial(cls._product, plan, stream, shape, this, chunk)
        first, second = shape.form.biased
        product(
            "Up", **gathering(this.x, this.batch, this.sorted, 2 * hidden), n=width, k=hidden,
            bias=weights.gate_up_bias if first else None,
            out=this.preactivation, activation=this.activation,
        )  # fmt: skip
        product(
            "Down", a=matrices(this.activation, 1, this.batch.picks, 2 * width), n=hidden, k=width,
            bias=weights.down_bias if second else None, out=this.results, out_of_chunk=True,
        )  # fmt: skip


class HopperBackward(_Products, Backward):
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
        row_bytes, rows = 2 * shape.intermediate, BOX + batch.picks  # see `windows`
        scratch = workspace.layout(
            2 * rows * shape.outputs,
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
        hidden, width, outputs = shape.hidden, shape.intermediate, shape.outputs
        product = partial(cls._product, plan, stream, shape, this, chunk)
        gate_grad = plus(this.gate_grad, BOX * 2 * outputs)
        product(
            "GateGrad", **gathering(this.grad, this.batch, this.sorted, 2 * hidden),
            n=width, k=hidden, preactivation=this.preactivation, out=gate_grad, dots=this.dots,
            activation=this.activation,
        )  # fmt: skip
        if shape.form.biased[1]:
            kernels.biases(
                plan, stream, shape, "Dots", this.sorted, chunk, **_grad_rows(shape, this),
                bias=this.weights.down_bias, dots=this.dots, parts=dot_parts(shape),
            )  # fmt: skip
        product(
            "InputGrad", a=matrices(gate_grad, 1, this.batch.picks, 2 * outputs),
            n=hidden, k=outputs, out=this.results, out_of_chunk=True,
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
        operands = (
            (this.x, this.gate_grad, shape.outputs, this.grad_gate_up),
            (this.grad, this.padded_activation, shape.intermediate, this.grad_down),
        )
        for number, (rows, wide, width, out) in enumerate(operands):
            if wanted[number]:
                product = "DownGrad" if number != shape.form.transposed[number] else "UpGrad"
                gemm(
                    plan, stream, shape, product, this.sorted, None, cls.tile,
                    **gathering(rows, this.batch, this.sorted, 2 * shape.hidden),
                    b=windows(wide, this.batch.picks, 2 * width), m=shape.hidden, n=width,
                    out=out, scale=scale, adds=this.adds[number],
                )  # fmt: skip
        sums = partial(kernels.biases, plan, stream, shape, "Sums", this.sorted, None, scale=scale)
        if wanted[2]:
            gate_grad = plus(this.gate_grad, BOX * 2 * shape.outputs)
            sums(rows=(gate_grad, None), width=shape.outputs, out=this.grad_gate_up_bias)
        if wanted[3]:
            sums(
                **_grad_rows(shape, this), weight_of=this.sorted.weight_of, out=this.grad_down_bias
            )


class NarrowForward(HopperForward):
    """Twice as many tiles, for work that would leave SMs idle. The results have the same bits."""

    tile = 128


class NarrowBackward(HopperBackward):
    """The same."""

    tile = 128
