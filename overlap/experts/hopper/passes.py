"""The fused passes with Hopper's own GEMM. Shapes are as in `base`."""

from typing import Any

from overlap.cuda import Plan, Stream
from overlap.experts.base import Bank, Shape
from overlap.experts.fused.kernels import projection_of
from overlap.experts.fused.passes import FusedBackward, FusedForward, Products
from overlap.experts.hopper.kernels import form_defines, gemm, weight_grad
from overlap.experts.hopper.tensor_maps import BOX, matrices, windows


def _matrices(shape: Shape, bank: Bank, projection: int) -> Any:
    """Those of `gate_up` or of `down`, as they lie in memory."""
    sizes = (shape.hidden, shape.intermediate) if projection else (shape.outputs, shape.hidden)
    rows, columns = sizes[::-1] if shape.form.transposed[projection] else sizes
    tensor = bank.tensors.weights.down if projection else bank.tensors.weights.gate_up
    return matrices(tensor, bank.experts, rows, 2 * columns)


class _Products(Products):
    """They read all but the gathered rows through tensor maps."""

    tile = 256
    spare_rows = BOX  # see `windows`

    @classmethod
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
        if "a" in fields:
            fields["a"] = matrices(fields["a"], 1, this.batch.picks, 2 * fields["k"])
        fields |= cls._before(plan, stream, shape, this, chunk, product)
        gemm(
            plan, stream, shape, product, this.sorted, chunk, cls.tile,
            form=form_defines(product, shape.form), bank=bank,
            b=_matrices(shape, bank, projection_of(product)), **fields,
        )  # fmt: skip

    @classmethod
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
        fields["b"] = windows(fields["b"], this.batch.picks, 2 * fields["n"])
        weight_grad(plan, stream, shape, product, this.sorted, tile=cls.tile, bank=bank, **fields)

    @classmethod
    def _before(
        cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int, product: str
    ) -> dict[str, Any]:
        """Add what has to run just before a chunk's product, and give more of its fields.

        This is where `passes_lora` joins in.
        """
        return {}


class HopperForward(_Products, FusedForward):
    """In tiles of 128 x 256."""


class HopperBackward(_Products, FusedBackward):
    """The same."""


class NarrowForward(HopperForward):
    """Twice as many tiles, for work that would leave SMs idle. The results have the same bits."""

    tile = 128


class NarrowBackward(HopperBackward):
    """The same."""

    tile = 128
