import pytest
import torch

import overlap
from overlap.errors import CheckpointError
from overlap.runtime.sharding import local
from tests.ranks import shared_runtime


def filled(value, hidden=64):
    """A layer all of whose weights are `value`."""
    layer = overlap.MoE(hidden, 32, 4, 2, shared_runtime(device="cpu"))
    for parameter in layer.parameters():
        local(parameter.data).fill_(value)
    return layer


def values(layer):
    return torch.cat([local(p.data).flatten() for p in layer.parameters()]).unique().tolist()


def save(folder, value, **options):
    return overlap.save_checkpoint(folder, filled(value), extra={"value": value}, **options)


def load(folder):
    """The value that was saved."""
    layer = filled(-1)
    value = overlap.load_checkpoint(folder, layer)["value"]
    assert values(layer) == [value]
    return value


def refused(folder, message):
    """With one line, and before any weight is touched."""
    layer = filled(-1)
    with pytest.raises(CheckpointError, match=message) as caught:
        overlap.load_checkpoint(folder, layer)
    assert values(layer) == [-1] and "\n" not in str(caught.value)
