"""The pickles in a save, which are read through allow-lists and so can run no code."""

import io
import pickle
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from overlap._torch_private import METADATA_GLOBALS
from overlap.errors import CheckpointError

_MOST_GPUS = 128
_NUMPY_FUNCTIONS = {
    "scalar": np.float64().__reduce__()[0],
    "_reconstruct": np.ones(1).__reduce__()[0],
}
#: What we allow beyond PyTorch's list. Schedulers leave NumPy's numbers in an optimizer's groups.
_ALSO_SAFE: list[Any] = [
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]},
    *(
        (function, f"numpy.{package}.multiarray.{name}")
        for name, function in _NUMPY_FUNCTIONS.items()
        for package in ("core", "_core")  # before and from NumPy 2
    ),
]


@dataclass(frozen=True)
class Pickled:
    """A value that is not a plain tensor, as `torch.save` writes it."""

    content: bytes

    @classmethod
    def of(cls, key: str, value: Any) -> Self:
        """Refuses now what could not be loaded later."""
        buffer = io.BytesIO()
        try:
            torch.save(value, buffer)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise CheckpointError(f"{key} cannot be pickled: {error}") from error
        pickled = cls(buffer.getvalue())
        pickled.value(key, torch.device("cpu"))
        return pickled

    def value(self, key: str, device: torch.device) -> Any:
        """Tensors that were on any GPU go to `device`."""
        places = {f"cuda:{index}": str(device) for index in range(_MOST_GPUS)}
        # The context takes its names off the list afterwards, also those that the user had put on.
        listed = torch.serialization.get_safe_globals()
        try:
            with torch.serialization.safe_globals([x for x in _ALSO_SAFE if x not in listed]):
                return torch.load(io.BytesIO(self.content), places, weights_only=True)
        except pickle.UnpicklingError as error:
            name = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
            raise CheckpointError(
                f"{key} holds {name[1] or name[2] if name else 'an object'}, which is not on the "
                "allow-list for loading. If it is a class that you trust, pass it to "
                "torch.serialization.add_safe_globals before you save or load"
            ) from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name in METADATA_GLOBALS.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")


def read_metadata(path: Path) -> dcp.Metadata:
    """DCP's index of a save."""
    content = path.read_bytes()
    try:
        metadata = _MetadataUnpickler(io.BytesIO(content)).load()
    except Exception as error:  # broken pickles raise nearly anything
        raise CheckpointError(f"{path} is damaged: {error}") from error
    if not isinstance(metadata, dcp.Metadata):
        raise CheckpointError(f"{path} is damaged: it holds a {type(metadata).__name__}")
    return metadata
