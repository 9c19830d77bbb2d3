"""Tensors that remember how they were made, so that any part can be computed alone.

Files and models lay weights out differently: one has a matrix for each expert, the other a stack
of them with gate and up joined. transformers converts between the two with ordinary tensor
operations. Run on `Deferred` tensors, they move no data, and leave a way to each part's source.
"""

import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from overlap._torch_private import map_tensors, tensors_in
from overlap.errors import CheckpointError
from overlap.integrations.hf.boxes import Box, blocks, common, shifted, volume, whole, within

#: Writes a box of a tensor into a tensor of the box's shape, which may have any dtype and device.
Fill = Callable[[Tensor, Box], None]


class Deferred(Tensor):
    """A meta tensor whose values `fill_in` can give."""

    fill_in: Fill
    #: Whether a part costs only that part. Otherwise each `fill_in` computes all of the tensor.
    in_parts = True

    @staticmethod
    def of(
        shape: Sequence[int], dtype: torch.dtype, fill: Fill, in_parts: bool = True
    ) -> "Deferred":
        """A tensor that `fill` defines."""
        tensor = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(Deferred)
        tensor.fill_in, tensor.in_parts = fill, in_parts
        return tensor

    @staticmethod
    def reading(
        shape: Sequence[int], dtype: torch.dtype, read: Callable[[Box], Tensor]
    ) -> "Deferred":
        """A tensor that `read` gives, a block at a time."""

        def fill(out: Tensor, box: Box) -> None:
            for block in blocks(box):
                out[within(block, box)].copy_(read(block))

        return Deferred.of(shape, dtype, fill)

    @staticmethod
    def viewing(tensor: Tensor) -> "Deferred":
        """A tensor whose values are at hand."""
        everything = whole(tensor.shape)
        return Deferred.reading(
            tensor.shape, tensor.dtype, lambda box: tensor.detach()[within(box, everything)]
        )

    def compute(self, box: Box | None = None) -> Tensor:
        """The values of `box`, or all, in host memory."""
        box = whole(self.shape) if box is None else box
        out = torch.empty([len(side) for side in box], dtype=self.dtype, device="cpu")
        self.fill_in(out, box)
        return out

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}

        def plainly(function: Any, *args: Any, **kwargs: Any) -> Any:
            return Tensor.__torch_function__(function, (Tensor,), args, kwargs)

        if name in ("__get__", "__set__", "requires_grad_") and not _views(func):
            return plainly(func, *args, **kwargs)
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            raise CheckpointError(f"transformers changes a weight in place, with {name}")

        def on_meta(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        if name == "__getitem__" and args[1] is Ellipsis:
            return args[0]
        if name in ("to", "cpu"):  # a part goes to its device when it is computed
            given = (*args[1:], kwargs.get("dtype"))
            dtypes = (getattr(value, "dtype", value) for value in given)
            dtype = next((d for d in dtypes if isinstance(d, torch.dtype)), args[0].dtype)
            return Deferred.of(args[0].shape, dtype, args[0].fill_in, args[0].in_parts)
        result = func(*map_tensors(on_meta, args), **map_tensors(on_meta, kwargs))
        outputs = tensors_in(result)
        if not outputs:
            return result
        if name in _RULES:
            fills = iter(_RULES[name](outputs, *args, **kwargs))
        else:
            fills = (_from_whole(func, args, kwargs, at) for at in range(len(outputs)))
        inputs = tensors_in((args, kwargs))
        in_parts = name in _RULES and all(getattr(t, "in_parts", True) for t in inputs)
        return map_tensors(lambda t: Deferred.of(t.shape, t.dtype, next(fills), in_parts), result)


def _views(func: Any) -> bool:
    """Whether it is a property that gives the tensor's values again."""
    return getattr(getattr(func, "__self__", None), "__name__", "") in ("T", "mT", "data")


def _from_whole(func: Any, args: Any, kwargs: Any, index: int) -> Fill:
    """For an operation that has no rule: compute its inputs whole, and run it."""

    def real(tensor: Tensor) -> Tensor:
        return tensor.compute() if isinstance(tensor, Deferred) else tensor

    def fill(out: Tensor, box: Box) -> None:
        result = tensors_in(func(*map_tensors(real, args), **map_tensors(real, kwargs)))[index]
        if out.shape != result.shape:
            warnings.warn(
                f"transformers converts a weight with {func.__name__}, which cannot be done in "
                f"parts, so a rank holds all {list(result.shape)} of it for a moment",
                stacklevel=1,
            )
        out.copy_(result[within(box, whole(result.shape))])

    return fill


# A rule gets an operation's results on the meta device and its arguments, and gives their fills.


def _fill_of(tensor: Tensor) -> Fill:
    return (tensor if isinstance(tensor, Deferred) else Deferred.viewing(tensor)).fill_in


def _unchanged(_: list[Tensor], tensor: Deferred, **__: Any) -> list[Fill]:
    return [tensor.fill_in]


def _with_axis(fill: Fill, dim: int) -> Fill:
    return lambda out, box: fill(out.squeeze(dim), (*box[:dim], *box[dim + 1 :]))


def _at_index(fill: Fill, dim: int, index: int) -> Fill:
    side = range(index, index + 1)
    return lambda out, box: fill(out.unsqueeze(dim), (*box[:dim], side, *box[dim:]))


def _joined(fills: list[Fill], sizes: list[int], dim: int) -> Fill:
    def fill(out: Tensor, box: Box) -> None:
        for inner, size, stop in zip(fills, sizes, accumulate(sizes), strict=True):
            part = common(box, (*box[:dim], range(stop - size, stop), *box[dim + 1 :]))
            if volume(part):
                inner(out[within(part, box)], shifted(part, dim, size - stop))

    return fill


def _cat(results: list[Tensor], tensors: Sequence[Tensor], dim: int = 0) -> list[Fill]:
    sizes = [tensor.shape[dim] for tensor in tensors]
    return [_joined(list(map(_fill_of, tensors)), sizes, dim % results[0].dim())]


def _stack(results: list[Tensor], tensors: Sequence[Tensor], dim: int = 0) -> list[Fill]:
    dim %= results[0].dim()
    return [_joined([_with_axis(_fill_of(t), dim) for t in tensors], [1] * len(tensors), dim)]


def _chunk(results: list[Tensor], tensor: Deferred, chunks: object, dim: int = 0) -> list[Fill]:
    def starting(start: int) -> Fill:
        return lambda out, box: tensor.fill_in(out, shifted(box, dim % tensor.dim(), start))

    starts = accumulate((result.shape[dim] for result in results[:-1]), initial=0)
    return list(map(starting, starts))


def _unbind(results: list[Tensor], tensor: Deferred, dim: int = 0) -> list[Fill]:
    return [_at_index(tensor.fill_in, dim % tensor.dim(), at) for at in range(len(results))]


def _squeeze(results: list[Tensor], tensor: Deferred, *_: Any, **__: Any) -> list[Fill]:
    def fill(out: Tensor, box: Box) -> None:
        sides = iter(side for side, size in zip(box, results[0].shape, strict=True) if size != 1)
        inner = tuple(range(1) if size == 1 else next(sides) for size in tensor.shape)
        if volume(box):
            tensor.fill_in(out.view([len(side) for side in inner]), inner)

    return [fill]


def _transpose(_: list[Tensor], tensor: Deferred, dim0: int, dim1: int) -> list[Fill]:
    def fill(out: Tensor, box: Box) -> None:
        sides = list(box)
        sides[dim0], sides[dim1] = box[dim1], box[dim0]
        tensor.fill_in(out.transpose(dim0, dim1), tuple(sides))

    return [fill]


_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_RULES: dict[str, Callable[..., list[Fill]]] = {
    "cat": _cat,
    "chunk": _chunk,
    "clone": _unchanged,
    "contiguous": _unchanged,
    "detach": _unchanged,
    "split": _chunk,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    "unbind": _unbind,
}
