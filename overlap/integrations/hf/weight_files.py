"""Files of weights, read and written a block at a time.

The safetensors library writes only tensors that are all in memory. For a part of a tensor it reads
all of it, or maps the file, whose pages then count as the process's memory. The format is the
length of a JSON header, that header, and the tensors' bytes in row-major order.
"""

import json
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from overlap import files
from overlap.errors import CheckpointError
from overlap.integrations.hf.boxes import Box, blocks, shape_of, whole, within
from overlap.integrations.hf.deferred import Deferred

WEIGHTS_FILE = "model.safetensors"
_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor."""
    return tensor.view(-1).view(torch.uint8)


def open_weights(path: str, weights_only: bool) -> dict[str, Deferred]:
    """The tensors of a safetensors file or of a pickle, none of them read yet."""
    from safetensors import SafetensorError, safe_open
    from transformers.modeling_utils import load_state_dict

    if not path.endswith(".safetensors"):
        mapped = load_state_dict(path, weights_only=weights_only)
        return {name: Deferred.viewing(tensor) for name, tensor in mapped.items()}
    try:
        with safe_open(path, "pt", backend="pread") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        start, version = file.tell(), _version(file.fileno())
    tensors = {}
    for name in names:
        shape, stored = header[name]["shape"], header[name]["dtype"]
        if stored not in _DTYPES:
            raise CheckpointError(f"{name} in {path} has the dtype {stored}, which is unsupported")
        offset = start + header[name]["data_offsets"][0]
        read = partial(_read, path, version, offset, shape, _DTYPES[stored])
        tensors[name] = Deferred.reading(shape, _DTYPES[stored], read)
    return tensors


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _read(
    path: str, version: tuple[int, int], offset: int, shape: list[int], dtype: torch.dtype, box: Box
) -> Tensor:
    """Each matrix of a stack is read by whole rows, since a read for each row would be slow."""
    out = torch.empty(shape_of(box), dtype=dtype, device="cpu")
    row_dim = max(0, len(shape) - 2)
    rows = (*box[: row_dim + 1], *whole(shape[row_dim + 1 :]))
    strides = [math.prod(shape[dim + 1 :]) * dtype.itemsize for dim in range(len(shape))]
    with files.naming(Path(path)), open(path, "rb") as file:
        for run in _runs(rows, shape):
            direct = rows == box
            part = out[within(run, box)] if direct else out.new_empty(shape_of(run))
            file.seek(offset + sum(s.start * n for s, n in zip(run, strides, strict=True)))
            file.readinto(as_bytes(part).numpy().data)
            if not direct:
                wanted = (*run[:-1], box[-1])
                out[within(wanted, box)] = part[within(wanted, run)]
        if _version(file.fileno()) != version:
            raise CheckpointError(f"{path} was changed while it was being read")
    return out


def _runs(box: Box, shape: list[int]) -> list[Box]:
    """The box in blocks that each lie in one stretch of the file."""
    if box[1:] == whole(shape[1:]):
        return list(blocks(box))
    inner = _runs(box[1:], shape[1:])
    return [(range(at, at + 1), *run) for at in box[0] for run in inner]


def write_weights(
    tensors: Mapping[str, Tensor], path: str, metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file, as that library's `save_file` does."""
    # Wide numbers go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        dtype, shape = _DTYPE_NAMES[tensor.dtype], list(tensor.shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with files.naming(Path(path)), open(path, "wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for _, tensor in ordered:
            source = tensor if isinstance(tensor, Deferred) else Deferred.viewing(tensor)
            for block in blocks(whole(tensor.shape)) if source.in_parts else [whole(tensor.shape)]:
                file.write(as_bytes(source.compute(block)).numpy().data)
