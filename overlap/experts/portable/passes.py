"""The fused passes with the GEMMs in Triton. Shapes are as in `base`."""

from typing import Any

from overlap.cuda import Plan, Stream, driver
from overlap.experts.base import Bank, Shape
from overlap.experts.fused.kernels import around, offsets_of, projection_of
from overlap.experts.fused.passes import FusedBackward, FusedForward, Products
from overlap.experts.portable.kernels import gemm_source
from overlap.experts.portable.tiles import tiling_for


def _gemm(
    plan: Plan, stream: Stream, shape: Shape, product: str, bank: Bank, **fields: Any
) -> None:
    tile = tiling_for(driver.architecture(plan.device)).tile
    fields.pop("row_bytes", None)  # gathered rows are as wide as the product says
    others = around(shape, bank, "chunks" in fields, "out_of_chunk" in fields)
    plan.launch_triton(
        gemm_source(product, shape.dtype, shape.form, tile, *others), stream, blocks=stream.sms,
        experts=bank.experts, **fields,
    )  # fmt: skip


class _Products(Products):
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
        weights = bank.tensors.weights
        _gemm(
            plan, stream, shape, product, bank,
            offsets=offsets_of(this.sorted, shape, chunk, bank.first),
            b=weights.down if projection_of(product) else weights.gate_up,
            weight_of=this.sorted.weight_of, **fields,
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
        offsets = offsets_of(this.sorted, shape, 0, bank.first)
        _gemm(plan, stream, shape, product, bank, offsets=offsets, chunks=shape.chunks, **fields)


class PortableForward(_Products, FusedForward):
    """In the GPU's `Tiling`."""


class PortableBackward(_Products, FusedBackward):
    """The same."""
