"""Events, by which a caller orders its own streams and the comm lane."""

from typing import Any, Self

import torch

from overlap.cuda import Stream


def _current_stream() -> Stream:
    if torch.cuda.is_initialized():
        return Stream.current(torch.device("cuda", torch.cuda.current_device()))
    return Stream.current(torch.device("cpu"))


class EventHandle:
    """Marks all that the current stream has queued. On a CPU that work is done already."""

    def __init__(self) -> None:
        self.mark = _current_stream().record()

    def current_stream_wait(self) -> None:
        """Hold the current stream back until the mark is reached."""
        _current_stream().wait(self.mark)


class EventOverlap:
    """The end of an asynchronous call. As a context, it is waited for on leaving.

    Attributes:
        event: None if there is nothing to wait for.
        extra_tensors: Whatever the caller wants to live as long as this does.
    """

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event, self.extra_tensors, self._releases = event, extra_tensors, False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Hold the current stream back until the call has ended, and if asked forget the event."""
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> Self:
        """Set the argument of the wait that ends the context."""
        self._releases = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        releases, self._releases = self._releases, False
        self.current_stream_wait(releases)
