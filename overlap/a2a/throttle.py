"""Slows one direction of a mirror's link to a stated rate.

Rows move at the real link's rate, and their stream then stands still until the slower one would
have carried them. So the time is that of the slower link, but the traffic comes in bursts.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from overlap.cuda import Source, Stream, address, launch


class _Args(ctypes.Structure):
    _fields_ = (("started", ctypes.c_void_p), ("nanoseconds", ctypes.c_int64))


THROTTLE = Source("a2a/throttle.cu", "throttle", _Args)
_AS_IT_IS = nullcontext()


class Throttle:
    """For one stream at a time. With no rate it does nothing."""

    def __init__(self, gb_s: float | None, device: torch.device) -> None:
        self._gb_s, self._started = gb_s, 0.0
        self._on_device = None
        if gb_s and device.type == "cuda":
            self._on_device = torch.empty(1, dtype=torch.int64, device=device)

    def start(self, stream: Stream) -> None:
        """A transfer is queued next."""
        if self._on_device is not None:
            launch(THROTTLE, _Args(address(self._on_device), -1), stream, blocks=1, threads=1)
        elif self._gb_s:
            self._started = time.monotonic()

    def finish(self, stream: Stream, size: int) -> None:
        """It has been queued, and moves this many bytes."""
        if not self._gb_s:
            return
        nanoseconds = round(size / self._gb_s)
        if self._on_device is not None:
            arguments = _Args(address(self._on_device), nanoseconds)
            launch(THROTTLE, arguments, stream, blocks=1, threads=1)
        else:
            time.sleep(max(0, self._started + nanoseconds / 1e9 - time.monotonic()))

    def carrying(self, stream: Stream, size: int) -> AbstractContextManager[None]:
        """Surrounds the queueing of a transfer, after that of its waits."""
        return self._slowed(stream, size) if self._gb_s else _AS_IT_IS

    @contextmanager
    def _slowed(self, stream: Stream, size: int) -> Iterator[None]:
        self.start(stream)
        yield
        self.finish(stream, size)


#: For a copy that does not cross the link.
UNSLOWED = Throttle(None, torch.device("cpu"))
