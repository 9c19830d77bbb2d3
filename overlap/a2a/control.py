"""The flags, tags and counts through which the ranks of a node keep in step.

They lie in shared host memory, where kernels, streams and the host can all read them. Each has one
writer, its rank. The only exception is a failure: the watchdog then forces the flags, to end
stream waits, which have no deadline of their own.

A CUDA graph repeats its kernels' arguments, so there a round cannot be a number that the host has
counted. With `relative`, a kernel raises a flag by one, and a wait is for a round that it reads
from one of this rank's own flags.
"""

import threading
import time
from collections import deque
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.capacity import Fault
from overlap.a2a.counters import Counters
from overlap.a2a.memory import HostMemory
from overlap.a2a.ops import Alarm, Gate
from overlap.a2a.ops.kernels import catch_up
from overlap.a2a.plan import report_width
from overlap.a2a.tag import Tag, require_same
from overlap.config import MAX_CHUNKS, MAX_EXPERTS
from overlap.cuda import Stream, driver
from overlap.distributed.group import Group
from overlap.errors import ExchangeError


class Flag(IntEnum):
    """The first six count rounds, one for each plan or piece. They wrap around."""

    PLANNED = 0  # the rank's report is written
    SENT = 1  # its rows are in the others' inboxes
    COLLECTED = 2  # it has emptied its inbox
    OFFERED = 3  # its results are in its outbox
    PULLED = 4  # it has read the others' outboxes
    CAME = 5  # its host has said how many tokens it brings
    FAILED = 6
    CLOSED = 7


COUNTERS = tuple(Flag)[: Flag.FAILED]

_FLAG_STRIDE = 16  # as in gate.cuh
_WRAP = 2**32
#: Just short of the wrap, so that every job, and every test, crosses it.
_FIRST_ROUND = _WRAP - 8
_TAGS_KEPT = 1024
_MESSAGE_BYTES = 1024
_STREAM_WAIT_AT_LEAST = 0
#: What the watchdog gets, beyond twice the timeout, before a waiting kernel gives up by itself.
_GRACE_SECONDS = 10


def behind(flags: np.ndarray, value: int) -> np.ndarray:
    """Which of the wrapping counters have not reached `value`."""
    return (flags - np.uint32(value)).view(np.int32) < 0


class Control:
    """One rank's view of the shared block. Making it is a collective call."""

    def __init__(
        self, group: Group, device: torch.device, ranks: int, counters: Counters, relative: bool
    ) -> None:
        self.relative = relative
        self.rank, self._size, self._counters = group.rank, group.size, counters
        self._members, self._health = group.members, group.health
        shapes = [
            (torch.uint32, (len(Flag), group.size, _FLAG_STRIDE)),
            (torch.int64, (_TAGS_KEPT, group.size, 1 + len(Tag._fields))),
            (torch.uint8, (group.size, _MESSAGE_BYTES)),
            # Two sets: a rank can plan its next call while another still reads the last. A graph
            # may use one twice in a row, but between replays all have read their reports.
            (torch.int64, (2, group.size, MAX_CHUNKS * report_width(ranks, MAX_EXPERTS))),
            (torch.int64, (2, 2, group.size)),
            (torch.int32, (group.size, len(Fault._fields))),
        ]
        sizes = [dtype.itemsize * int(np.prod(shape)) for dtype, shape in shapes]
        self.memory = HostMemory(group, device, sum(sizes) if group.rank == 0 else 1)
        flags, tags, messages, self._reports, shared_sizes, faults = (
            part.view(dtype).view(shape)
            for part, (dtype, shape) in zip(
                self.memory.blocks[0][: sum(sizes)].split(sizes), shapes, strict=True
            )
        )
        #: [flag, rank]
        self.flags = flags.numpy()[:, :, 0]
        self._signatures = flags.numpy()[:, :, 1:3]
        self._tags, self._messages = tags.numpy(), messages.numpy()
        self._sizes, self._faults = shared_sizes.numpy(), faults.numpy()
        self.alarm = Alarm(
            self._faults[self.rank], self.flags[Flag.FAILED, self.rank :], self._health.flag
        )
        self._blocks_done = list(torch.zeros(len(Flag), dtype=torch.int32, device=device))
        Stream.current(device).synchronize()

        #: The last round that this rank has queued, for each counter.
        self.issued = dict.fromkeys(COUNTERS, _FIRST_ROUND)
        self._history: dict[Flag, deque[tuple[int, Tag]]] = {
            flag: deque(maxlen=_TAGS_KEPT) for flag in COUNTERS
        }
        self._announced = 0
        self._unconfirmed: deque[tuple[int, Tag]] = deque(maxlen=_TAGS_KEPT)
        self._lock = threading.Lock()
        self.flags[: len(COUNTERS), self.rank] = _FIRST_ROUND
        group.gather(None, "set up its flags")
        self._health.listen(self._fail)

    @property
    def captured(self) -> bool:
        """Whether a graph may raise flags that the host does not count."""
        return self._health.captured

    def gate(self, tag: Tag, raises: Flag, awaited: Flag | None = None, signature: int = 0) -> Gate:
        """The gate of the operation that raises this rank's next round of a flag."""
        self.issued[raises] = value = (self.issued[raises] + 1) % _WRAP
        self._history[raises].append((value, tag))
        return Gate(
            None if awaited is None else self.flags[awaited],
            self.flags[Flag.FAILED],
            self.flags[raises, self.rank :],
            self._blocks_done[raises],
            value,
            self.relative,
            signature,
            self._signatures[raises, self.rank :],
        )

    def entrance(self, awaited: Flag, signature: int = 0) -> Gate:
        """The gate of an operation that raises no flag."""
        return Gate(
            self.flags[awaited],
            self.flags[Flag.FAILED],
            signature=signature,
            signatures=self._signatures[awaited],
        )

    def wait(self, stream: Stream, flag: Flag, value: int, own: Flag, ahead: int = 0) -> None:
        """Hold `stream` back until every rank's flag has reached `value`.

        That is `ahead` of this rank's flag `own`, when the stream gets here. Unless the wait is
        relative, it takes no SM.
        """
        if stream.queue is None:
            mine = (int(self.flags[own, self.rank]) + ahead) % _WRAP
            self.poll(flag, mine if self.relative else value)
            return
        if self.relative:
            mine_at, seconds = (
                self.flags[own, self.rank :],
                2 * self._health.timeout + _GRACE_SECONDS,
            )
            catch_up(stream, self.entrance(flag), self.alarm, mine_at, ahead, self.rank, seconds)
            return
        first, stride = self.flags[flag].ctypes.data, self.flags.strides[1]
        for at in range(first, first + self._size * stride, stride):
            driver.call("cuStreamWaitValue32", stream.handle, at, value, _STREAM_WAIT_AT_LEAST)

    def release(self, gate: Gate) -> None:
        """Raise a gate's flag from the host, after all that it has written."""
        assert gate.raised is not None
        with self._lock:  # as a fence
            gate.raised[0] = gate.round

    def poll(self, flag: Flag, value: int) -> None:
        """Hold the host back until every rank's flag has reached `value`, or one has failed."""
        start, seconds = time.monotonic(), np.zeros(self._size)
        while (late := behind(self.flags[flag], value)).any() and not self.failed():
            time.sleep(min((time.monotonic() - start) / 10, 1e-3))
            seconds[late] = time.monotonic() - start
        if flag in (Flag.PLANNED, Flag.CAME):
            self._counters.add_waits(self._members, seconds)

    def poll_last(self, flag: Flag) -> None:
        """`poll` for this rank's last round. If rounds are relative, it must have been raised."""
        self.poll(flag, int(self.flags[flag, self.rank]) if self.relative else self.issued[flag])

    def share_sizes(self, tag: Tag, tokens: int, chunks: int) -> list[list[int]]:
        """Every rank's tokens, and every rank's chunks. It waits for their hosts, and no device."""
        gate = self.gate(tag, Flag.CAME)
        self._sizes[gate.round % 2, :, self.rank] = tokens, chunks
        self.release(gate)
        self.poll(Flag.CAME, gate.round)
        return self._sizes[gate.round % 2].tolist()

    def reports(self, plan: int, pieces: int, width: int) -> Tensor:
        """Every rank's reports for a round of `PLANNED`, [ranks, pieces, width]."""
        return self._reports[plan % 2, :, : pieces * width].view(-1, pieces, width)

    def announce(self, tag: Tag) -> None:
        """Post the tag of the next exchange.

        Of two ranks that differ, the later one sees it here, before it has sent a row.
        """
        self._announced += 1
        entry = self._tags[self._announced % _TAGS_KEPT, self.rank]
        entry[1:] = tag
        entry[0] = self._announced
        self._unconfirmed.append((self._announced, tag))
        self.compare_tags()

    def compare_tags(self) -> None:
        """Fail if a rank has posted another tag than ours for the same exchange."""
        # The lock is also the fence between posting our tag and reading the others.
        with self._lock:
            try:
                while self._unconfirmed and self._confirm(*self._unconfirmed[0]):
                    self._unconfirmed.popleft()
                if len(self._unconfirmed) > 1:
                    self._confirm(*self._unconfirmed[-1])
                return
            except ExchangeError as error:
                mismatch = str(error)
        self._health.fail(mismatch)

    def _confirm(self, number: int, tag: Tag) -> bool:
        entries = self._tags[number % _TAGS_KEPT].tolist()
        for rank, (posted, *other) in enumerate(entries):
            if posted == number:
                require_same(self._members[self.rank], tag, self._members[rank], other)
        return all(posted >= number for posted, *_ in entries)

    def tag_of(self, flag: Flag, value: int) -> Tag | None:
        """The exchange that a recent round belongs to."""
        if self.captured and flag is not Flag.CAME:
            return None
        return dict(self._history[flag].copy()).get(value % _WRAP)

    def _fail(self, message: str) -> None:
        """Tell the node's ranks, and their kernels, that the job has failed."""
        with self._lock:
            if not self.failed():
                text = np.frombuffer(message.encode()[: _MESSAGE_BYTES - 1], np.uint8)
                self._messages[self.rank, : len(text)] = text
                self.flags[Flag.FAILED, self.rank] = 1

    def failed(self) -> bool:
        """Whether any rank has failed."""
        return bool(self.flags[Flag.FAILED].any())

    def look(self) -> None:
        """Pass on another rank's failure, which shows here sooner than anywhere else."""
        if self.failed():
            rank = self.flags[Flag.FAILED].argmax()
            fault = Fault(*self._faults[rank].tolist())
            message = self._messages[rank].tobytes().rstrip(b"\0").decode(errors="replace")
            self._health.fail(fault.describe(self._members) if fault.problem else message)

    def force_flags(self) -> None:
        """End every wait for a round that has been queued. Only after a failure."""
        for flag in COUNTERS:
            self.flags[flag] = (self.issued[flag] + _WRAP // 4) % _WRAP

    def close(self) -> None:
        """Let go of the block."""
        self._health.forget(self._fail)
        self.memory.unmap()
        self.memory.free()
