"""The signals through which the GPUs of a node keep in step.

They lie in shared host memory, where kernels, streams and the host can all read them. Each has one
writer, its rank. The only exception is a failure: the watchdog then forces them, to end stream
waits, which have no deadline of their own.

Every pass raises three signals in turn, and waits for all ranks to have raised each. A rank lowers
a signal once it has seen the next one complete on all ranks, since all have then passed their
waits for it, and it does so before it raises the third. So no rank can see a level that is left
over from the last pass, and every pass waits for the same levels. That is why a stream can do the
waiting, on no SM, with the same arguments in each replay of a plan or of a CUDA graph.

Beside each level is its epoch, which the device counts up, and by which the watchdog finds a rank
that has stayed behind. Two passes that run at once use different channels of signals and buffers.
"""

import time
from collections import deque
from enum import IntEnum

import numpy as np
import torch

from overlap.a2a.faults import ErrorRecord, Fault
from overlap.a2a.header import Header
from overlap.a2a.memory import fence, shared_arrays
from overlap.a2a.ops import Handshake
from overlap.a2a.ops.base import EPOCH, LEVEL, WRITTEN
from overlap.a2a.peers import Peers
from overlap.cuda import Plan, Stream, driver


class Signal(IntEnum):
    """The level of the first is 1, and that of the others counts the pieces that are done."""

    READY = 0  # the rank's buffers are free, and its counts are written
    SENT = 1  # its rows are in the other ranks' receive buffers
    PUBLISHED = 2  # its results are in its send buffer


CHANNELS = 2

#: A signal has a cache line to itself.
_LINE_WORDS = 16
#: The words of a rank's first line.
_FAILED, _CLOSED = 0, 1
_WRAP = 2**32
#: Just short of the wrap, so that every job, and every test, crosses it.
_FIRST_EPOCH = _WRAP - 8
_FORCED_LEVEL = 2**30
_PASSES_KEPT = 1024
_MESSAGE_BYTES = 1024
#: Two kernels that may run at once never share their words of progress.
_ROLES = ("raise", "await")
_SPIN_SECONDS = 2e-4


def behind(epochs: np.ndarray, value: int) -> np.ndarray:
    """Which of the wrapping counters have not reached `value`."""
    return (epochs - np.uint32(value)).view(np.int32) < 0


def pause(waited: float) -> None:
    """Between two looks at another rank. Sleeping takes longer than a short wait does."""
    if waited > _SPIN_SECONDS:
        time.sleep(min(waited / 10, 1e-3))


class Signals:
    """One rank's view of them, and of the node's failures. Making it is a collective call."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        group = peers.group
        self.rank, self._members, self._health = group.rank, peers.members, group.health
        lines = 1 + CHANNELS * len(Signal)
        self._memory, (words, self._messages, self._faults) = shared_arrays(
            group,
            device,
            (np.uint32, (lines, _LINE_WORDS)),
            (np.uint8, (_MESSAGE_BYTES,)),
            (np.int32, (len(Fault._fields),)),
        )
        words = peers.each_row(words)
        self.failed, self.closed = words[:, 0, _FAILED], words[:, 0, _CLOSED]
        self._failed = self.failed.data
        #: [rank, channel, signal, word]
        self.words = words[:, 1:].reshape(len(words), CHANNELS, len(Signal), _LINE_WORDS)
        self.errors = ErrorRecord(
            self._faults[self.rank], self.failed[self.rank :], self._health.flag
        )

        self.words[self.rank, :, :, EPOCH] = _FIRST_EPOCH
        start = torch.tensor([0, 0, 0, _FIRST_EPOCH - _WRAP], dtype=torch.int32, device=device)
        self._progress = start.repeat(CHANNELS, len(Signal), len(_ROLES), 1)
        Stream.current(device).synchronize()
        self._begun = [_FIRST_EPOCH] * CHANNELS
        self._passes = [deque[tuple[int, Header]](maxlen=_PASSES_KEPT) for _ in range(CHANNELS)]
        group.gather(None, "set up its signals")
        self._health.listen(self._fail)

    def handshake(
        self,
        channel: int,
        *,
        awaits: Signal | None = None,
        raises: Signal | None = None,
        level: int = 1,
        lowers: bool = False,
    ) -> Handshake:
        """For a kernel. With `lowers`, it lowers the signal before the one that it awaits."""
        signals, mine = self.words[:, channel], self.words[self.rank, channel]
        role = (raises, 0) if raises is not None else (awaits, 1)
        return Handshake(
            None if awaits is None else signals[:, awaits, LEVEL],
            self.failed,
            None if raises is None else mine[raises],
            mine[awaits - 1] if lowers and awaits is not None else None,
            self._progress[channel][role],
            len(self._members),
            signals.strides[0] // 4,
            level,
        )

    def wait(self, plan: Plan, stream: Stream, channel: int, signal: Signal, level: int) -> None:
        """Hold `stream` back until every rank has raised the signal to `level`.

        It looks at this rank's first, which shows that the others' are those of this pass.
        """
        levels = self.words[:, channel, signal, LEVEL]
        if not driver.has_streams(plan.device):
            plan.call(stream, self.poll, levels, level)
            return
        order = np.roll(np.arange(len(levels)), -self.rank)
        plan.wait_for_words(
            stream, (levels.ctypes.data + order * levels.strides[0]).tolist(), level
        )

    def poll(self, levels: np.ndarray, level: int) -> None:
        """The same wait on a CPU."""
        start = time.monotonic()
        while (levels < level).any() and not self.any_failed():
            pause(time.monotonic() - start)

    def note_pass(self, channel: int, header: Header) -> None:
        """A pass is about to raise READY."""
        self._begun[channel] += 1
        self._passes[channel].append((self._begun[channel] % _WRAP, header))

    def epochs(self) -> np.ndarray:
        """[rank, channel, signal]: how often it has been raised, by kernels and by streams."""
        return self.words[..., EPOCH] + self.words[..., WRITTEN]

    def current_pass(self, channel: int) -> Header | None:
        """The one that this rank's GPU has begun last. The host does not see a graph's."""
        epoch = int(self.words[self.rank, channel, Signal.READY, EPOCH])
        return None if self._health.captured else dict(self._passes[channel].copy()).get(epoch)

    def _fail(self, message: str) -> None:
        """Tell the node's ranks, and their kernels, that the job has failed."""
        if not self.any_failed():
            text = np.frombuffer(message.encode()[: _MESSAGE_BYTES - 1], np.uint8)
            self._messages[self.rank, : len(text)] = text
            fence()
            self.failed[self.rank] = 1

    def any_failed(self) -> bool:
        """Whether any rank has failed."""
        return any(self._failed)

    def look(self) -> None:
        """Pass on another rank's failure, which shows here sooner than anywhere else."""
        if self.any_failed():
            fence()
            rank = self.failed.argmax()
            fault = Fault(*self._faults[rank].tolist())
            message = self._messages[rank].tobytes().rstrip(b"\0").decode(errors="replace")
            self._health.fail(fault.describe(self._members) if fault.problem else message)

    def force(self) -> None:
        """End every wait. Only after a failure, which kernels must see first."""
        fence()
        self.words[..., LEVEL] = _FORCED_LEVEL

    def close(self) -> None:
        """Let go of the shared memory."""
        self._health.forget(self._fail)
        self._memory.unmap()
        self._memory.free()
