"""Optimizer helpers for models that mix plain tensors with the experts' DTensors."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from overlap.errors import InputError, require_types
from overlap.runtime.guard import pipeline_of, require_same_layers
from overlap.runtime.sharding import local, sum_partial_gradient


def param_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The trainable parameters, as optimizer groups that foreach and fused kernels can take.

    Those kernels, the default on a GPU, refuse a group that mixes tensors and DTensors.
    """
    require_types(model=(model, nn.Module))
    groups: dict[Any, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
            groups.setdefault(mesh, []).append(parameter)
    return [{"params": parameters} for parameters in groups.values()]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Clip the gradients by their norm over all ranks, and return that norm.

    Each parameter counts once: the experts of every rank, one copy of the dense ones, and in a
    pipeline those of every stage. Every rank must call it, and all get the same norm.
    """
    if isinstance(parameters, nn.Module):
        raise InputError("parameters must be tensors, such as model.parameters(), not the model")
    if not norm_type > 0:
        raise InputError(f"norm_type must be positive, not {norm_type}")
    listed = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
    require_same_layers(listed, "clip_grad_norm_")
    for parameter in listed:
        sum_partial_gradient(parameter)
    grads, pipeline = [p.grad for p in listed if p.grad is not None], pipeline_of(listed)
    if not grads and pipeline is None:
        return torch.zeros(())

    def total(norms: Iterable[Tensor]) -> Tensor:
        return torch.linalg.vector_norm(torch.stack(list(norms)), norm_type)

    def over(part: Tensor, mesh: DeviceMesh, axis: int) -> Tensor:
        everyone = [torch.empty_like(part) for _ in range(mesh.size(axis))]
        dist.all_gather(everyone, part, group=mesh.get_group(axis))
        return total(everyone)

    by_spread: dict[Any, list[Tensor]] = {}
    for grad in grads:
        spread = (grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None
        wide = torch.promote_types(grad.dtype, torch.float32)
        mine = local(grad) if local(grad).numel() else local(grad).new_zeros(1)
        norm = torch.linalg.vector_norm(mine, norm_type, dtype=wide)
        by_spread.setdefault(spread, []).append(norm)

    parts = []
    for spread, norms in by_spread.items():
        part = total(norms)
        for axis, placement in enumerate(spread[1] if spread else ()):
            if not placement.is_replicate():
                part = over(part, spread[0], axis)
        parts.append(part)

    norm = total(parts or [torch.zeros((), device=listed[0].device)])
    if pipeline is not None:
        norm = over(norm.double(), pipeline, 0).to(norm.dtype)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for grad in grads:
        local(grad).mul_(factor)
    return norm
