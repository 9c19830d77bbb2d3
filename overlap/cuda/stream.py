"""A place to queue work."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from overlap.cuda import driver


def capturing(device: torch.device) -> bool:
    """Whether the caller's stream is being captured in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@dataclass(frozen=True, eq=False)
class Stream:
    """A CUDA stream with the number of SMs that its kernels may fill.

    In a plan, no queue means the stream that is current at each replay. On a CPU there never is
    one: work is done when it is issued.
    """

    device: torch.device
    queue: torch.cuda.Stream | None = None
    sms: int = 0
    #: A byte for each `%smid`, which our kernels set when they run there.
    visited: torch.Tensor | None = None

    @classmethod
    def current(cls, device: torch.device) -> Self:
        """The caller's stream, with the whole GPU."""
        if device.type != "cuda":
            return cls(device)
        return cls(device, torch.cuda.current_stream(device.index), driver.sm_count(device))

    @classmethod
    def of_caller(cls, device: torch.device) -> Self:
        """For a plan: whichever stream is current when it runs, with the whole GPU."""
        return cls(device, None, driver.sm_count(device))

    def resolved(self) -> "Stream":
        """The caller's stream, if it stands for that."""
        return self if self.queue is not None else Stream.current(self.device)

    @property
    def handle(self) -> int:
        """The driver's name for the stream."""
        assert self.queue is not None
        return self.queue.cuda_stream

    def use(self) -> AbstractContextManager[Any]:
        """Send PyTorch's own operations to this stream."""
        if self.queue is None or self.queue == torch.cuda.current_stream(self.device.index):
            return nullcontext()
        return torch.cuda.stream(self.queue)

    def record(self) -> torch.cuda.Event | None:
        """Mark all that is queued so far."""
        return None if self.queue is None else self.queue.record_event()

    def wait(self, event: torch.cuda.Event | None) -> None:
        """Hold later work back until the mark is reached."""
        if self.queue is not None and event is not None:
            self.queue.wait_event(event)

    def synchronize(self) -> None:
        """Block the host until the queue is empty."""
        if self.queue is not None:
            self.queue.synchronize()
