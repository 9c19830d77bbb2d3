"""The two lanes and their streams."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Self

import torch

from overlap.cuda import Stream

_NCCL_MOST_BLOCKS = 32
#: Two for NCCL, one to send and one to receive.
LEAST_SMS_FOR_TWO_HOPS = 4


def nccl_blocks(sms: int) -> int:
    """The most that fit. NCCL rounds an all-to-all's blocks up to a power of two."""
    return 1 << (min(sms, _NCCL_MOST_BLOCKS).bit_length() - 1)


class Lane(Enum):
    """A set of SMs."""

    COMM = "comm"
    COMPUTE = "compute"


@dataclass(frozen=True)
class Lanes:
    """The compute lane has one stream and the comm lane two, or three across nodes.

    `network`, if it is there, has up to half of the comm lane for the hop between nodes. The rest
    moves rows inside the node. Where both directions of that link run at once, `send` and `receive`
    each fill half of it. Otherwise one kernel at a time fills it all, on `comm`: `send`'s queue.
    """

    compute: Stream
    comm: Stream
    send: Stream
    receive: Stream
    network: Stream | None = None

    @classmethod
    def of(
        cls, compute: Stream, first: Stream, second: Stream, network: Stream | None = None
    ) -> Self:
        """Make the lanes from a compute stream and some streams over all the comm SMs."""
        if network is not None:
            network = replace(network, sms=nccl_blocks(network.sms // 2))
            first = replace(first, sms=first.sms - network.sms)
        half = first.sms // 2
        send, receive = replace(first, sms=first.sms - half), replace(second, sms=half)
        return cls(compute, first, send, receive, network)

    @classmethod
    def inline(cls, device: torch.device) -> Self:
        """Both lanes on the caller's stream, for work that has nothing to overlap."""
        stream = Stream.current(device)
        return cls(stream, stream, stream, stream)

    @property
    def comm_sms(self) -> int:
        """The SMs of the whole comm lane."""
        return self.comm.sms + (self.network.sms if self.network else 0)

    @cached_property
    def outer_hop(self) -> "Lanes":
        """The lanes as the hop between nodes sees them: its rows go on to the comm lane."""
        network = self.network or self.comm
        return Lanes(self.comm, network, network, network)

    def streams(self, lane: Lane) -> tuple[Stream, ...]:
        """A lane's distinct queues."""
        if lane is Lane.COMPUTE:
            return (self.compute,)
        return (self.send, self.receive, *([self.network] if self.network else ()))

    def apart_from_caller(self) -> list[Stream]:
        """The queues of both lanes, without the current stream."""
        caller = Stream.current(self.compute.device)
        return [s for lane in Lane for s in self.streams(lane) if s.queue != caller.queue]

    def follow_caller(self) -> None:
        """Hold the lanes back until the current stream has done all that it has queued."""
        if others := self.apart_from_caller():
            queued = Stream.current(self.compute.device).record()
            for stream in others:
                stream.wait(queued)
