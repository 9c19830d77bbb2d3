"""The form in which a call's rows travel, and in which its experts take them."""

from dataclasses import dataclass

from torch import Tensor

from overlap import experts, fp8
from overlap.cuda import Stream


@dataclass(frozen=True)
class Codec:
    """A row has scales of its own, so it makes no difference on which rank it is packed."""

    travel_packed: bool
    taken_packed: bool
    kernels: str

    def depart(self, x: Tensor) -> Tensor:
        """What is sent for `x`. It is made on the caller's stream, and not by the comm lane."""
        if not self.travel_packed or x.dtype == fp8.PACKED:
            return x
        packed = fp8.empty_packed(x, *x.shape)
        experts.convert(Stream.current(x.device), x.detach(), packed, self.kernels)
        return packed

    def room(self, arrived: Tensor, like: Tensor) -> Tensor:
        """Where the experts will find the rows that were like `like` before they left."""
        if self.travel_packed == self.taken_packed:
            return arrived
        if self.taken_packed:
            return fp8.empty_packed(arrived, *arrived.shape)
        return like.new_empty((len(arrived), like.shape[1]))

    def arrive(self, stream: Stream, arrived: Tensor, room: Tensor, rows: slice) -> None:
        """Bring some of the rows into the `room`."""
        if room is not arrived:
            experts.convert(stream, arrived[rows], room[rows], self.kernels)
