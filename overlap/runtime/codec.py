"""The form in which a call's rows travel, and in which its experts take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from overlap import experts, fp8


class Codec(NamedTuple):
    """A row has scales of its own, so it makes no difference on which rank it is packed."""

    travel_packed: bool
    taken_packed: bool
    kernels: str

    def encode(self, x: Tensor) -> Tensor:
        """What is sent for `x`. It is made on the caller's stream, and not by the comm lane."""
        if not self.travel_packed:
            return x
        packed = fp8.empty_packed(x, *x.shape)
        experts.convert(x.detach(), packed, self.kernels)
        return packed

    def conversion(self, dtype: torch.dtype, hidden: int) -> experts.Conversion | None:
        """What has to happen to rows of this kind between their arrival and the experts."""
        if self.travel_packed == self.taken_packed:
            return None
        return experts.Conversion(self.taken_packed, dtype, hidden, self.kernels)


def room_for(how: experts.Conversion, like: Tensor, rows: int) -> Tensor:
    """Where so many converted rows go."""
    if how.pack:
        return fp8.empty_packed(like, rows, how.hidden)
    return like.new_empty((rows, how.hidden), dtype=how.dtype)
