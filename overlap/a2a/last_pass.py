"""Keeps a rank's passes in order when its caller changes streams."""

import torch

from overlap.cuda import Stream, capturing, driver


class LastPass:
    """A pass's first signal says that this rank is done with its buffers, on whichever stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._caller: int | None = None
        #: The caller's stream in that pass.
        self.stream = Stream.current(device)

    def follow(self) -> None:
        """Hold the current stream back until the last pass has ended."""
        if not driver.has_streams(self._device):
            return
        caller = driver.current_stream(self._device)
        if caller != self._caller and not capturing(self._device):
            stream = Stream.current(self._device)
            stream.wait(self.stream.record())
            self._caller, self.stream = caller, stream
