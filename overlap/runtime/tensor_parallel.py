"""Calls under tensor parallelism, where some ranks have the same tokens and one loss.

Each of those ranks takes a share of the tokens, so that none is routed or computed twice.
"""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from overlap.errors import InputError

_SAMPLED_COLUMNS = 8


class SameTokens:
    """The tensor-parallel ranks of a layer. As in PyTorch, a plain tensor is the same on all."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self._checked = mesh, False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @torch.compiler.disable
    @torch.no_grad()
    def check(self, x: Tensor) -> None:
        """In the first call, since it waits for the device."""
        if self._checked:
            return
        sample = x[..., :_SAMPLED_COLUMNS].float().nan_to_num(0, 0, 0).cpu().contiguous()
        everyones: list[Any] = [None] * self.mesh.size()
        dist.all_gather_object(everyones, sample, self.mesh.get_group())
        first, rounding = everyones[0], 0.02 * everyones[0].norm()
        if any(o.shape != first.shape or o.dist(first) > rounding for o in everyones):
            raise InputError(
                f"the tensor-parallel ranks {self.mesh.mesh.tolist()} have different tokens. Give "
                "them the same batch and the same seed. If each has a part of the sequence, pass "
                "the layer a DTensor, as SequenceParallel gives with use_local_output=False"
            )
        self._checked = True


class Share:
    """This rank's share of one call's tokens."""

    def __init__(self, x: Tensor, same: SameTokens | None) -> None:
        self._placements: tuple[Placement, ...] | None = None
        if isinstance(x, DTensor):
            self._mesh = x.device_mesh
            self._placements = tuple(Replicate() if p.is_partial() else p for p in x.placements)
        else:
            assert same is not None
            self._mesh = same.mesh
            same.check(x)
        if self._mesh.ndim != 1 or x.dim() < 2:
            raise InputError(
                "under tensor parallelism x must be [..., tokens, hidden] on a mesh of one axis, "
                f"not {list(x.shape)} on {self._mesh}"
            )
        (given,) = self._placements or (None,)
        by_tokens = type(given) is Shard and given.dim < x.dim() - 1
        self._shard = given if by_tokens and given else Shard(x.dim() - 2)
        #: The ranks that share the tokens.
        self.ranks, self._shape = self._mesh.mesh.tolist(), x.shape

    def _spread(self, tensor: Tensor) -> DTensor:
        if isinstance(tensor, DTensor):
            return tensor
        return DTensor.from_local(tensor, self._mesh, [Replicate()])

    def take(self, tensor: Tensor) -> Tensor:
        """This rank's part of a tensor that has a value or a row for each token."""
        return self._spread(tensor).redistribute(placements=[self._shard]).to_local()

    def give(self, mine: Tensor) -> Tensor:
        """The result for all tokens, laid out as `x` was."""
        stride = torch.empty(self._shape, device="meta").stride()
        y = DTensor.from_local(mine, self._mesh, [self._shard], shape=self._shape, stride=stride)
        return y.redistribute(placements=self._placements) if self._placements else y.full_tensor()

    def dense(self, weight: Tensor) -> Tensor:
        """A weight of which each rank has a copy. Its gradient is then that of all the tokens."""
        return self._spread(weight).to_local(grad_placements=[Partial()])

    def total(self, mine: Tensor) -> Tensor:
        """The sum over the ranks."""
        return DTensor.from_local(mine, self._mesh, [Partial()]).full_tensor()
