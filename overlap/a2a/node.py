"""The shared memory through which the ranks of a node keep in step, from its making to its end."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from overlap.a2a.buffers import BufferSet
from overlap.a2a.counters import Counters
from overlap.a2a.last_pass import LastPass
from overlap.a2a.meeting import Meeting
from overlap.a2a.memory import SharedMemory, shared_arrays
from overlap.a2a.ops import Ops
from overlap.a2a.peers import Peers
from overlap.a2a.signals import CHANNELS, Signals
from overlap.a2a.watchdog import Watchdog

_CLOSING_SECONDS = 2.0


class Node:
    """One rank's view of it. Making it is a collective call, which also verifies the `buffers`.

    Each rank has so many `words` of counts in each channel.
    """

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        peers: Peers,
        counters: Counters,
        buffers: BufferSet,
        words: int,
    ) -> None:
        self._device, self._group, self._buffers = device, peers.group, buffers
        self._closed = False
        self.last_pass = LastPass(device)
        array = (np.int64, (CHANNELS, words))
        self._counts_memory, (counts,) = shared_arrays(peers.group, device, array)
        #: [rank, channel, word]
        self.counts = peers.each_row(counts)
        self.own_counts = list(torch.from_numpy(counts[peers.group.rank]))
        self.signals = Signals(peers, device)
        self.meeting = Meeting(peers, self.signals, counters)
        self._watchdog = Watchdog(self.signals, self.meeting, peers)
        try:
            buffers.verify(ops)
        except BaseException:
            self.close()
            raise

    def close(self, more: Sequence[SharedMemory] = ()) -> None:
        """Free it all, with the buffers and any `more` memory. Needs no other rank to take part."""
        if self._closed:
            return
        self._closed = True
        if self._group.health.captured:  # a replay runs on a stream that we do not know
            torch.cuda.synchronize(self._device)
        self.last_pass.stream.synchronize()
        every = [*self._buffers.memories(), *more]
        for memory in every:
            memory.unmap()
        self.signals.closed[self._group.rank] = 1
        # The driver forbids freeing what another process has mapped. If one is slow to let go, the
        # blocks stay until this process ends.
        if all(memory.outlives_its_owner for memory in every) or self._all_have_closed():
            for memory in every:
                memory.free()
        self._watchdog.stop()
        self.meeting.close()
        self.signals.close()
        self._counts_memory.unmap()
        self._counts_memory.free()

    def _all_have_closed(self) -> bool:
        closed, deadline = self.signals.closed, time.monotonic() + _CLOSING_SECONDS
        while not closed.all() and time.monotonic() < deadline:
            time.sleep(1e-3)
        return bool(closed.all())
