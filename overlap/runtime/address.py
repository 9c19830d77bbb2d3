"""How a custom op, which takes only tensors and numbers, finds the module that it is called for."""

import copy
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from overlap.errors import OverlapError

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Address:
    """Its owner's number, in a tensor: the compiler would make a graph for each plain number."""

    def __init__(self, owner: object) -> None:
        number = next(_numbers)
        _owners[number] = owner
        with torch.inference_mode(False):
            self.number = torch.tensor([number], device="cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Address":
        """A copy of the owner has an address of its own."""
        return Address(copy.deepcopy(owner_at(self.number), memo))


def owner_at(number: Tensor) -> Any:
    """For an `Address.number`."""
    if (owner := _owners.get(int(number))) is None:
        raise OverlapError("a compiled graph has outlived the layer that it calls")
    return owner
