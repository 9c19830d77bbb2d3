"""Lets PyTorch's optimizers, clipping and `GradScaler` take a model with spread experts.

They hand lists of tensors to one foreach or fused kernel, which raises if a list mixes plain
tensors with DTensors, or the DTensors of two meshes. These wrappers split such a list by mesh, and
pass any other on as it is. They go round private names, since the public functions are often
imported before we are.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import utils

from overlap.patching import around


@functools.cache
def split_lists_by_mesh() -> None:
    """From now on, for the whole process."""
    around(torch._C, "_group_tensors_by_device_and_dtype", _group)
    around(utils.clip_grad, "_get_total_norm", _total_norm)
    around(utils, "get_total_norm", _total_norm)
    around(torch, "_foreach_zero_", _for_each_mesh)
    around(torch, "_amp_foreach_non_finite_check_and_unscale_", _for_each_mesh)


def _by_mesh(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the plain tensors, and of each mesh's."""
    found: dict[Any, list[int]] = {}
    for at, tensor in enumerate(tensors):
        found.setdefault(tensor.device_mesh if isinstance(tensor, DTensor) else None, []).append(at)
    return list(found.values())


class _Key(tuple[Any, ...]):
    """A group's (device, dtype), which equals no other group's."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def _group(group: Any, lists: Sequence[Sequence[Any]], with_indices: bool = False) -> Any:
    meshes = _by_mesh(lists[0]) if lists else []
    if len(meshes) <= 1:
        return group(lists, with_indices)
    groups = {}
    for positions in meshes:
        part = [[tensors[at] for at in positions] if tensors else [] for tensors in lists]
        for key, (members, indices) in group(part, with_indices).items():
            groups[_Key(key)] = members, [positions[index] for index in indices]
    return groups


def _for_each_mesh(kernel: Callable[..., None], tensors: Sequence[Tensor], *rest: Any) -> None:
    for positions in _by_mesh(tensors) or [[]]:
        kernel([tensors[at] for at in positions], *rest)


def _total_norm(
    norm: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if len(meshes := _by_mesh(listed)) > 1:
        parts = [norm([listed[at] for at in mesh], norm_type, False, foreach) for mesh in meshes]
        listed = [part.full_tensor() if isinstance(part, DTensor) else part for part in parts]
    return norm(listed, norm_type, error_if_nonfinite, foreach)
