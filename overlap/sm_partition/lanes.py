"""The two lanes and their streams."""

from dataclasses import dataclass, replace
from enum import Enum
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


@dataclass(frozen=True, eq=False)
class Lanes:
    """The compute lane has one stream and the comm lane four, or five across nodes.

    `network`, if it is there, has up to half of the comm lane for the hop between nodes. The rest
    moves rows inside the node. Where both directions of that link run at once, `send` and `receive`
    each fill half of it. Otherwise each kernel fills it all, on `comm`: `send`'s queue.
    `outward` and `inward` hold the copy engines' work, so that no kernel waits behind a copy.
    """

    compute: Stream
    comm: Stream
    send: Stream
    receive: Stream
    outward: Stream
    inward: Stream
    network: Stream | None = None

    @classmethod
    def of(
        cls,
        compute: Stream,
        first: Stream,
        second: Stream,
        outward: Stream,
        inward: Stream,
        network: Stream | None = None,
    ) -> Self:
        """Make the lanes from a compute stream and some streams over all the comm SMs."""
        if network is not None:
            network = replace(network, sms=nccl_blocks(network.sms // 2))
            first = replace(first, sms=first.sms - network.sms)
        half = first.sms // 2
        send, receive = replace(first, sms=first.sms - half), replace(second, sms=half)
        return cls(compute, first, send, receive, outward, inward, network)

    @classmethod
    def inline(cls, device: torch.device) -> Self:
        """Both lanes on the caller's stream, for work that has nothing to overlap."""
        stream = Stream.of_caller(device)
        return cls(*[stream] * 6)

    @property
    def comm_sms(self) -> int:
        """The SMs of the whole comm lane."""
        return self.comm.sms + (self.network.sms if self.network else 0)

    @property
    def between_nodes(self) -> Stream:
        """The stream of the hop between nodes."""
        return self.network or self.comm

    @property
    def aside(self) -> Stream:
        """Like `comm`, but on `receive`'s queue: for sums that must not wait behind a dispatch."""
        return replace(self.receive, sms=self.comm.sms)

    def streams(self, lane: Lane) -> tuple[Stream, ...]:
        """A lane's distinct queues."""
        if lane is Lane.COMPUTE:
            return (self.compute,)
        inside = (self.send, self.receive, self.outward, self.inward)
        return (*inside, self.network) if self.network else inside

    def queues(self) -> list[Stream]:
        """Those of both lanes, apart from the caller's stream."""
        return [s for lane in Lane for s in self.streams(lane) if s.queue is not None]

    def follow_caller(self) -> None:
        """Hold the lanes back until the current stream has done all that it has queued."""
        if queues := self.queues():
            queued = Stream.current(self.compute.device).record()
            for stream in queues:
                stream.wait(queued)

    def join_caller(self) -> None:
        """The reverse."""
        caller = Stream.current(self.compute.device)
        for stream in self.queues():
            caller.wait(stream.record())

    def synchronize(self) -> None:
        """Block the host until the lanes and the current stream are idle."""
        for stream in (*self.queues(), Stream.current(self.compute.device)):
            stream.synchronize()
