"""The ranks that share a layer's experts, as seen from the host."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from overlap.errors import DeviceError, ExchangeError

T = TypeVar("T")


class Group:
    """Passes small Python values among the ranks, for set-up. Alone unless it joins a world."""

    def __init__(self, timeout: float, teams: list[list[int]] | None = None) -> None:
        """Join the one of the `teams` that has this rank; by default all ranks are one team."""
        self.timeout, self._teams = timeout, teams
        self.rank, self.size = 0, 1
        #: Our own gloo group, so that nothing of ours can cross the user's collectives.
        self.gloo: dist.ProcessGroup | None = None
        if dist.is_initialized() and dist.get_world_size() > 1:
            self.gloo = self.new_process_group("gloo", timeout)
            self.rank, self.size = self.gloo.rank(), self.gloo.size()

    def new_process_group(
        self, backend: str, timeout: float, options: Any = None
    ) -> dist.ProcessGroup:
        """Another process group of the same ranks. All ranks of all teams call it."""
        seconds = timedelta(seconds=timeout)
        if self._teams is None:
            return dist.new_group(backend=backend, timeout=seconds, pg_options=options)
        return dist.new_subgroups_by_enumeration(self._teams, seconds, backend, options)[0]

    def gather(self, value: T, purpose: str) -> list[T]:
        """Every rank's value, on every rank. Also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            try:
                dist.all_gather_object(values, value, group=self.gloo)
            except RuntimeError as error:
                raise ExchangeError(
                    f"a rank did not come to {purpose} within {self.timeout:g} s: {error}"
                ) from error
        return values

    def attempt(self, action: Callable[[], T], purpose: str) -> T:
        """Run `action` on every rank. If it fails on one, it raises on all. Also a barrier."""
        failure: Exception | None = None
        try:
            result = action()
        except (OSError, RuntimeError, MemoryError) as error:
            failure = error
        messages = self.gather(None if failure is None else str(failure), purpose)
        for rank, message in enumerate(messages):
            if message is not None:
                raise DeviceError(f"rank {rank} could not {purpose}: {message}") from failure
        return result

    def close(self) -> None:
        """Free the group. Involves no other rank."""
        destroy(self.gloo)
        self.gloo = None


def destroy(group: dist.ProcessGroup | None) -> None:
    """Destroy a process group, unless it went with its world."""
    if group is None or not dist.is_initialized():
        return
    try:
        dist.get_backend(group)
    except ValueError:
        return
    dist.destroy_process_group(group)
