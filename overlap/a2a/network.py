"""NCCL's and gloo's collectives, each with a deadline.

gloo blocks the host and keeps the deadline itself. NCCL only queues, so a thread watches the GPU
get through the collectives, and aborts them when one takes too long.
"""

import itertools
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from overlap.a2a.rows import Rows
from overlap.a2a.signals import behind
from overlap.cuda import Stream, driver
from overlap.distributed import nccl
from overlap.distributed.group import Group, destroy
from overlap.distributed.rendezvous import START_UP_SECONDS, environment
from overlap.errors import DeviceError, ExchangeError
from overlap.sm_partition import nccl_blocks

#: NCCL puts these before the number of blocks that a communicator was made with.
NCCL_OVERRIDES = (
    "NCCL_MIN_CTAS",
    "NCCL_MAX_CTAS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MIN_P2P_NCHANNELS",
    "NCCL_CGA_CLUSTER_SIZE",
)
#: A wait this long is worth asking whether a rank has left.
_LONG_SECONDS = 2.0
_MARKS, _WRAP = 4096, 2**32
_AT_LEAST = 0


@dataclass
class _Queued:
    """Collectives that the GPU may not have got through."""

    exchange: object
    number: int
    seconds: float
    #: Runs on the host once they are done.
    then: Callable[[], None] | None
    #: When the GPU was first seen to have reached them.
    since: float | None = None


class _Marks:
    """How far the GPU has come, in host memory: asking an event can block behind a stuck kernel."""

    def __init__(self) -> None:
        self._memory = torch.zeros(_MARKS, dtype=torch.int32, device="cpu", pin_memory=True)
        self._words = self._memory.numpy().view(np.uint32)

    def write(self, stream: Stream, number: int) -> None:
        address = self._words[number % _MARKS :].ctypes.data
        driver.call("cuStreamWriteValue32", stream.handle, address, number % _WRAP, 0)

    def reached(self, number: int) -> bool:
        return not behind(self._words[number % _MARKS :][:1], number % _WRAP)[0]


def _new_nccl_group(group: Group, sms: int) -> dist.ProcessGroup:
    for name in filter(os.environ.get, NCCL_OVERRIDES):
        warnings.warn(f"{name} overrides NCCL's share of comm_sms. Unset it", stacklevel=2)
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = nccl_blocks(sms)
    options.config.cga_cluster_size = 0  # its default of 4 blocks may not fit a lane made of pairs
    options.config.blocking = 0  # only such a communicator is safe to abort at any time
    with environment(nccl.leave_failures_to_us()):
        return group.new_process_group("nccl", group.health.timeout + START_UP_SECONDS, options)


class Network:
    """The collectives of one group, on at most `sms` SMs. Making it is a collective call."""

    def __init__(self, group: Group, device: torch.device, sms: int) -> None:
        self._group, self._health, self._device = group, group.health, device
        self._queued: deque[_Queued] = deque()
        self._looking, self._calling = threading.Lock(), threading.Lock()
        self._stop = threading.Event()
        self._numbers = itertools.count(2, 2)  # a mark at the start, and the next at the end
        self._marks = _Marks() if device.type == "cuda" else None
        self._seconds = group.health.timeout + START_UP_SECONDS  # while NCCL connects
        self._nccl = _new_nccl_group(group, sms) if device.type == "cuda" else None
        self._thread = threading.Thread(target=self._watch, name="overlap-network", daemon=True)
        if self._nccl is not None:
            self._thread.start()
        try:
            self._verify()
            if self._nccl is not None:
                self._check_that_calls_only_queue()
        except BaseException:
            self.close()
            raise
        self._seconds = group.health.timeout

    def _verify(self) -> None:
        """Pass a payload between every pair. That also makes NCCL's connections, which blocks."""
        size, rank, stream = self._group.size, self._group.rank, Stream.current(self._device)
        payloads = torch.arange(size * size * 256, device=self._device).view(size, size, 256)
        seen = torch.empty_like(payloads[0])
        with self.communicating("pass a test payload", stream):
            self.swap(Rows(seen), Rows(payloads[rank]), [1] * size, [1] * size)
            everyone = self.gather(seen)
        stream.synchronize()
        self._health.raise_if_failed()
        if not torch.equal(everyone, payloads.transpose(0, 1)):
            raise DeviceError(f"a test payload among ranks {self._group.members} came out corrupt")

    def _check_that_calls_only_queue(self) -> None:
        """Hold the stream back and make a call: it must return before the stream is let go."""
        size, stream = self._group.size, Stream.current(self._device)
        sent, seen = torch.zeros(2, size, 256, dtype=torch.int64, device=self._device)
        gate = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True).numpy()
        release = threading.Timer(_LONG_SECONDS, gate.fill, [1])
        release.start()
        try:
            driver.call("cuStreamWaitValue32", stream.handle, gate.ctypes.data, 1, _AT_LEAST)
            with self.communicating("try out NCCL", stream):
                self.swap(Rows(seen), Rows(sent), [1] * size, [1] * size)
            blocked = bool(gate[0])
        finally:
            release.cancel()
            gate.fill(1)
            stream.synchronize()
        if blocked:
            warnings.warn(
                f"NCCL's calls block the host here (torch {torch.__version__}), so traffic over "
                "NCCL will not overlap with computation",
                stacklevel=2,
            )

    @contextmanager
    def communicating(
        self, exchange: object, stream: Stream, then: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Surrounds the calls of `gather` and `swap`. `then` may raise an `ExchangeError`."""
        queued = _Queued(exchange, next(self._numbers), self._seconds, then)
        with self._group.waiting(exchange), self._calling, stream.use():
            self._health.raise_if_failed()
            if self._marks is not None:
                self._marks.write(stream, queued.number)
            self._queued.append(queued)
            yield
            if self._marks is not None:
                self._marks.write(stream, queued.number + 1)
        self.look()
        self._health.raise_if_failed()

    def gather(self, mine: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        everyone = mine.new_empty((self._group.size, *mine.shape))
        self._call(dist.all_gather, list(everyone), mine)
        return everyone

    def swap(self, out: Rows, rows: Rows, outgoing: list[int], incoming: list[int]) -> None:
        """Send each rank its run of `rows`, and fill `out` with theirs."""
        for received, sent in zip(out.tensors(), rows.tensors(), strict=True):
            self._call(dist.all_to_all_single, received, sent, incoming, outgoing)

    def _call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        """NCCL's blocking form is the one that runs on our stream, and so on the lane's SMs."""
        if self._nccl is None:
            self._group.call(collective, *arguments)
        else:
            collective(*arguments, group=self._nccl)

    def look(self) -> None:
        """Finish with what is done."""
        with self._looking:
            while self._queued and self._health.failure is None:
                oldest = self._queued[0]
                if self._marks is not None and not self._marks.reached(oldest.number + 1):
                    if oldest.since is None and self._marks.reached(oldest.number):
                        oldest.since = time.monotonic()
                    return
                self._queued.popleft()
                try:
                    if oldest.then is not None:
                        oldest.then()
                except ExchangeError as error:
                    self._health.fail(str(error))

    def _keep_deadline(self) -> None:
        """The clock starts with this rank's GPU, so earlier work never counts against others."""
        with self._looking:
            oldest = self._queued[0] if self._queued else None
        if oldest is None or oldest.since is None:
            return
        if (waited := time.monotonic() - oldest.since) > oldest.seconds:
            self._health.blame(oldest.exchange, self._group.others)
        elif waited > _LONG_SECONDS:
            self._health.look_for_leavers(oldest.exchange)

    def _watch(self) -> None:
        assert self._nccl is not None
        with driver.context(self._device):
            while self._health.failure is None and not self._stop.wait(self._health.period):
                self.look()
                self._keep_deadline()
            if self._health.failure is not None:
                # An aborted kernel may send anything, so the others get time to hear of it first.
                time.sleep(2 * self._health.period)
                # No thread may be inside NCCL. A call that has just begun is let through. One that
                # is stuck is not inside either: PyTorch is polling it, and sees the abort.
                locked = self._calling.acquire(timeout=1)
                self._nccl.abort()
                if locked:
                    self._calling.release()

    def close(self) -> None:
        """Free the communicator. NCCL may wait for the node's other ranks, but we do not."""
        self._stop.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()
        if self._nccl is None:
            return
        freeing = threading.Thread(target=destroy, args=(self._nccl,), daemon=True)
        try:
            freeing.start()
        except RuntimeError:  # Python is exiting, and the world is destroyed next
            return
        freeing.join(5 * _LONG_SECONDS)
