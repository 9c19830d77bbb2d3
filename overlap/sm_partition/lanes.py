"""The two lanes and their streams."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import torch

from overlap.cuda import Stream


class Lane(Enum):
    """A set of SMs."""

    COMM = "comm"
    COMPUTE = "compute"


@dataclass(frozen=True)
class Lanes:
    """The compute lane has one stream and the comm lane two.

    Where both directions of a link run at once, `send` and `receive` each fill half of the comm
    lane. Otherwise one kernel at a time fills all of it, on `comm`, which is `send`'s queue.
    """

    compute: Stream
    comm: Stream
    send: Stream
    receive: Stream

    @classmethod
    def of(cls, compute: Stream, first: Stream, second: Stream) -> Self:
        """Make the lanes from a compute stream and two streams over all the comm SMs."""
        half = first.sms // 2
        return cls(compute, first, replace(first, sms=first.sms - half), replace(second, sms=half))

    @classmethod
    def inline(cls, device: torch.device) -> Self:
        """Both lanes on the caller's stream, for work that has nothing to overlap."""
        stream = Stream.current(device)
        return cls(stream, stream, stream, stream)

    def streams(self, lane: Lane) -> tuple[Stream, ...]:
        """A lane's distinct queues."""
        return (self.compute,) if lane is Lane.COMPUTE else (self.send, self.receive)
