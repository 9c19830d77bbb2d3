"""NCCL's and gloo's collectives, each with a deadline.

gloo blocks the host and keeps the deadline itself. NCCL only queues, so a thread watches the GPU
get through the collectives, and aborts them when one takes too long.
"""

import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from overlap.a2a.group import Group, destroy
from overlap.a2a.rows import Rows
from overlap.cuda import Stream, driver
from overlap.errors import DeviceError, ExchangeError
from overlap.sm_partition import NCCL_MOST_BLOCKS

#: NCCL puts these before the number of blocks that a communicator was made with.
NCCL_OVERRIDES = ("NCCL_MIN_CTAS", "NCCL_MAX_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_CGA_CLUSTER_SIZE")
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


@dataclass
class _Queued:
    """Collectives that the GPU may not have got through."""

    exchange: object
    started: torch.cuda.Event | None
    #: Runs on the host once they are done.
    then: Callable[[], None] | None
    finished: torch.cuda.Event | None = None
    #: When the GPU was first seen to have reached them.
    since: float | None = None


def _new_nccl_group(group: Group, sms: int) -> dist.ProcessGroup:
    for name in filter(os.environ.get, NCCL_OVERRIDES):
        warnings.warn(f"{name} overrides NCCL's share of comm_sms. Unset it", stacklevel=2)
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = min(sms, NCCL_MOST_BLOCKS)
    options.config.cga_cluster_size = 0  # its default of 4 blocks may not fit a lane made of pairs
    # PyTorch would answer a fault by ending the process. It reads this when a group is made.
    before, os.environ[_ERROR_HANDLING] = os.environ.get(_ERROR_HANDLING), "0"
    try:
        return group.new_process_group("nccl", 2 * group.health.timeout + 60, options)
    finally:
        del os.environ[_ERROR_HANDLING]
        os.environ.update({} if before is None else {_ERROR_HANDLING: before})


class Network:
    """The collectives of one group, on at most `sms` SMs. Making it is a collective call."""

    def __init__(self, group: Group, device: torch.device, sms: int) -> None:
        self._group, self._health, self._device = group, group.health, device
        self._queued: deque[_Queued] = deque()
        self._looking, self._calling = threading.Lock(), threading.Lock()
        self._stop = threading.Event()
        self._nccl = _new_nccl_group(group, sms) if device.type == "cuda" else None
        self._thread = threading.Thread(target=self._watch, name="overlap-network", daemon=True)
        if self._nccl is not None:
            self._thread.start()
        try:
            self._verify()
        except BaseException:
            self.close()
            raise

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

    @contextmanager
    def communicating(
        self, exchange: object, stream: Stream, then: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Surrounds the calls of `gather` and `swap`. `then` may raise an `ExchangeError`."""
        queued = _Queued(exchange, stream.record(), then)
        with self._group.waiting(exchange), self._calling, stream.use():
            self._health.raise_if_failed()
            self._queued.append(queued)
            yield
            queued.finished = stream.record()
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
        if self._nccl is not None:
            collective(*arguments, group=self._nccl)
            return
        # No reference to gloo's group is kept: its connections close with the last one.
        work = collective(*arguments, group=self._group.gloo, async_op=True)
        while not work.is_completed():
            self._health.raise_if_failed()
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=self._health.period))
        work.wait()

    def look(self) -> None:
        """Finish with what is done, and fail if the oldest of the rest is overdue."""
        with self._looking:
            while self._queued and self._health.failure is None:
                oldest = self._queued[0]
                if self._nccl is not None and not (oldest.finished and oldest.finished.query()):
                    self._keep_deadline(oldest)
                    return
                self._queued.popleft()
                try:
                    if oldest.then is not None:
                        oldest.then()
                except ExchangeError as error:
                    self._health.fail(str(error))

    def _keep_deadline(self, queued: _Queued) -> None:
        """The clock starts with this rank's GPU, so earlier work never counts against others."""
        if queued.since is None:
            queued.since = time.monotonic() if queued.started and queued.started.query() else None
        elif time.monotonic() - queued.since > self._health.timeout:
            self._health.blame(queued.exchange, self._group.others)

    def _watch(self) -> None:
        assert self._nccl is not None
        with driver.context(self._device):
            while self._health.failure is None and not self._stop.wait(self._health.period):
                self.look()
            if self._health.failure is not None:
                # An aborted kernel may send anything, so the others get time to hear of it first.
                time.sleep(2 * self._health.period)
                # A call that has just begun is let through; one that is stuck is not waited for.
                locked = self._calling.acquire(timeout=1)
                self._nccl.abort()
                if locked:
                    self._calling.release()

    def close(self) -> None:
        """Free the communicator. Needs no other rank to take part."""
        self._stop.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()
        destroy(self._nccl)
