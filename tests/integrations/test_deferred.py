"""Any part of a deferred tensor is that part of the tensor that PyTorch computes."""

from itertools import combinations, product

import pytest
import torch

from overlap.errors import CheckpointError
from overlap.integrations.hf.boxes import volume, whole, within
from overlap.integrations.hf.deferred import Deferred

VALUES = torch.arange(24.0).view(2, 3, 4)
OPERATIONS = {
    "as transformers reads": lambda t: t[...].to(device="cpu", dtype=torch.float64),
    "cat": lambda t: torch.cat([t, t.chunk(2, dim=1)[1]], dim=-2),
    "stack": lambda t: torch.stack(t.unbind(1)[::-1], dim=-1),
    "split": lambda t: torch.split(t, [1, 3], dim=2)[1],
    "one of a stack": lambda t: torch.chunk(t, 2)[1].squeeze().contiguous(),
    "uneven chunks": lambda t: t.chunk(2, -2)[1].clone().detach(),
    "transpose": lambda t: torch.transpose(t, dim0=0, dim1=-1),
}


def logged(reads):
    def read(box):
        reads.append(volume(box))
        return VALUES[within(box, whole(VALUES.shape))]

    return Deferred.reading(VALUES.shape, VALUES.dtype, read)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_box_is_right_and_reads_no_more_than_it_has(name):
    reads = []
    got, want = OPERATIONS[name](logged(reads)), OPERATIONS[name](VALUES)
    assert got.in_parts and (got.shape, got.dtype) == (want.shape, want.dtype) and not reads
    sides = ([range(*ends) for ends in combinations(range(n + 1), 2)] for n in want.shape)
    for box in product(*sides):
        reads.clear()
        assert torch.equal(got.compute(box), want[within(box, whole(want.shape))])
        assert sum(reads) == volume(box)


@pytest.mark.parametrize("operation", [lambda t: t.reshape(6, 4), lambda t: t[1].T * 2])
def test_another_operation_is_computed_whole_with_a_warning(operation):
    got = operation(logged([]))
    with pytest.warns(UserWarning, match="cannot be done in parts"):
        assert torch.equal(got.compute((range(1, 3), range(2))), operation(VALUES)[1:3, :2])
    assert not got.in_parts and not got.contiguous().in_parts


def test_a_change_in_place_is_refused_since_it_would_be_lost():
    with pytest.raises(CheckpointError, match="in place, with mul_"):
        logged([]).mul_(2)
    with pytest.raises(CheckpointError, match="in place, with __setitem__"):
        logged([])[0] = 1
