"""Drawing weights."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


@torch.no_grad()
def draw_like_linear(matrix: Tensor, generator: torch.Generator | None = None) -> None:
    """Fill a weight as `nn.Linear` does.

    A sharded one is drawn whole, since on CPU ranks every shard would get the same numbers.
    """
    bound = 1 / math.sqrt(matrix.shape[-1])
    if not isinstance(matrix, DTensor):
        matrix.uniform_(-bound, bound, generator=generator)
        return
    whole = matrix.to_local().new_empty(matrix.shape).uniform_(-bound, bound, generator=generator)
    mesh, placements = matrix.device_mesh, matrix.placements
    matrix.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))
