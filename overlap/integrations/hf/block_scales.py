"""Checkpoints in FP8 with a scale for each block, as DeepSeek and Qwen publish them.

Beside a matrix `NAME` lies `NAME_scale_inv`, with the factor of each block. The blocks at the lower
and right edges may be cut short. transformers' own dequantiser divides the matrix evenly among its
scales instead, and so cannot read those.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from overlap.errors import CheckpointError, ConfigError
from overlap.integrations.hf.boxes import Box
from overlap.integrations.hf.deferred import Deferred

#: The rows and columns that share a scale.
BlockSize = tuple[int, int]

_SCALES = "_scale_inv"
#: Scales for rounding a layer's input, which a dequantised model does not do.
_INPUT_SCALES = ("activation_scale", "input_scale")
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def block_size(config: Mapping[str, Any], name: object) -> BlockSize | None:
    """What a model's config says of its blocks. None if the model is not quantised."""
    text_config = config.get("text_config") or {}
    settings = config.get("quantization_config") or text_config.get("quantization_config")
    if not settings:
        return None
    method, size = settings.get("quant_method"), settings.get("weight_block_size", (128, 128))
    if method != "fp8":
        raise ConfigError(
            f"{name} is quantised with {getattr(method, 'value', method)}, and only fp8 with "
            "block scales is supported"
        )
    sides = size if isinstance(size, list | tuple) else ()
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ConfigError(
            f"{name} is quantised with the weight_block_size {size}, where two positive integers "
            "are needed"
        )
    return sides[0], sides[1]


def dequantised(stored: Mapping[str, Deferred], size: BlockSize | None) -> dict[str, Deferred]:
    """The weights that the files stand for, without the scales.

    The files show which weights are quantised, so `modules_to_not_convert` is not needed.
    """
    weights = dict(stored)
    for name, values in stored.items():
        scales = weights.pop(name + _SCALES, None)
        if scales is None:
            if size and values.dtype in _FP8:
                raise CheckpointError(f"{name} is in FP8, but the files have no {name}{_SCALES}")
            if size and name.endswith(_INPUT_SCALES):
                del weights[name]
            continue
        if size is None:
            raise CheckpointError(
                f"the files have {name}{_SCALES}, but the model's config has no quantization_config"
            )
        _check(name, values, scales, size)
        read = partial(_read, values, scales, size)
        weights[name] = Deferred.reading(values.shape, torch.float32, read)
    return weights


def _check(name: str, values: Tensor, scales: Tensor, size: BlockSize) -> None:
    if values.dtype not in _FP8 or values.dim() < 2 or not scales.is_floating_point():
        raise CheckpointError(
            f"{name} is {values.dtype} {list(values.shape)} with scales of {scales.dtype}, where "
            "an FP8 matrix with floating-point scales is expected"
        )
    *stack, rows, columns = values.shape
    grid = [*stack, -(-rows // size[0]), -(-columns // size[1])]
    if list(scales.shape) != grid:
        raise CheckpointError(
            f"{name}{_SCALES} is {list(scales.shape)}, but {list(values.shape)} in blocks of "
            f"{size[0]} x {size[1]} needs {grid}"
        )


def _read(values: Deferred, scales: Deferred, size: BlockSize, box: Box) -> Tensor:
    """In fp32, so that the product is rounded to the model's dtype once."""
    sides = list(zip(box[-2:], size, strict=True))
    grid = [range(side.start // n, (side.stop - 1) // n + 1) for side, n in sides]
    rows, columns = (
        torch.arange(side.start, side.stop, device="cpu") // n - side.start // n
        for side, n in sides
    )
    factors = scales.compute((*box[:-2], *grid)).float()
    return values.compute(box).float().mul_(factors[..., columns].index_select(-2, rows))
