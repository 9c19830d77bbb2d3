"""Some ranks, as seen from the host."""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from overlap._torch_private import set_timeout
from overlap.distributed.health import Health
from overlap.errors import ConfigError, DeviceError, ExchangeError, OverlapError, first_line

T = TypeVar("T")
#: The tag of messages that nobody receives.
_PROBE = 2**30


class Group:
    """Passes small Python values among the ranks, for set-up. Alone unless it joins a world."""

    def __init__(self, health: Health, teams: Sequence[Sequence[int]] | None = None) -> None:
        """Join the one of the `teams` that has this rank; by default all ranks are one team."""
        self.health, self._teams = health, teams
        me, everyone = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        #: The members' ranks in the world, ascending. Messages use these.
        self.members = sorted(next(team for team in teams or [range(everyone)] if me in team))
        self.rank, self.size = self.members.index(me), len(self.members)
        #: Our own gloo group, so that nothing of ours can cross the user's collectives.
        self.gloo = self.new_process_group("gloo", health.timeout) if everyone > 1 else None
        if teams is None and everyone > 1:
            health.disconnected = self._disconnected

    def _disconnected(self, rank: int) -> bool:
        """A process's sockets close when it dies, and gloo then refuses to send to it.

        A live rank never takes the message, so nothing but gloo's notice of it travels.
        """
        if (gloo := self.gloo) is None or not _exists(gloo):
            return False
        try:
            dist.isend(torch.zeros(1, device="cpu"), group=gloo, group_dst=rank, tag=_PROBE)
        except RuntimeError:
            return True
        return False

    @property
    def others(self) -> list[int]:
        """The other members' ranks in the world."""
        return self.members[: self.rank] + self.members[self.rank + 1 :]

    @contextmanager
    def waiting(self, exchange: object) -> Iterator[None]:
        """Turn what a collective raises into an error that names the missing rank."""
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, ExchangeError):
                self.health.blame(exchange, self.others, first_line(error))
            self.health.raise_if_failed()
            raise

    @contextmanager
    def naming_absent_ranks(self) -> Iterator[None]:
        """When one of PyTorch's own collectives breaks in this context, say which rank is why."""
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "/gloo/" not in str(error):
                raise
            with self.waiting("a collective of PyTorch's"):
                raise

    def new_process_group(
        self, backend: str, timeout: float, options: Any = None
    ) -> dist.ProcessGroup:
        """Another process group of the same ranks. All ranks of all teams call it."""
        seconds = timedelta(seconds=timeout)
        if options is not None:
            set_timeout(options, seconds)
        with self.waiting("connect"):
            if self._teams is None:
                return dist.new_group(backend=backend, timeout=seconds, pg_options=options)
            teams = [list(team) for team in self._teams]
            return dist.new_subgroups_by_enumeration(teams, seconds, backend, options)[0]

    def gather(self, value: T, purpose: str) -> list[T]:
        """Every rank's value, on every rank. Also a barrier."""
        if self.size == 1:
            return [value]
        self._begin(purpose)
        mine = pickle.dumps(value)
        with self.waiting(purpose):
            longest = max(map(int.from_bytes, self._gather_bytes(len(mine).to_bytes(8))))
            return list(map(pickle.loads, self._gather_bytes(mine.ljust(longest))))

    def _begin(self, purpose: str) -> None:
        self.health.raise_if_failed()
        if set(self.health.peers) <= set(self.members):
            self.health.begin(purpose)

    @torch.inference_mode(False)  # gloo's own thread fills the tensors
    def _gather_bytes(self, mine: bytes) -> list[bytes]:
        sent = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        everyone = sent.new_empty((self.size, len(sent)))
        self.call(dist.all_gather, list(everyone), sent)
        return [row.tobytes() for row in everyone.numpy()]

    def call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        """Run it over gloo. A failure ends the wait: ranks that have heard of it stay away."""
        if self.gloo is None:  # which would mean the program's own group
            raise OverlapError("this runtime is closed")
        # No reference to gloo's group is kept: its connections close with the last one.
        work = collective(*arguments, group=self.gloo, async_op=True)
        while not work.is_completed():
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=self.health.period))
            if not work.is_completed():
                self.health.raise_if_failed()
        work.wait()

    def require_same(self, settings: Mapping[str, Any]) -> None:
        """Raise, on every rank, if two differ in any of the settings."""
        first, *others = self.gather(dict(settings), "compare settings")
        for rank, other in zip(self.members[1:], others, strict=True):
            for key in first | other:
                if other.get(key) != first.get(key):
                    raise ConfigError(
                        f"the ranks disagree on {key}: {first.get(key)!r} on rank "
                        f"{self.members[0]}, {other.get(key)!r} on rank {rank}"
                    )

    @torch.inference_mode(False)
    def greatest(self, numbers: Sequence[int], purpose: str) -> list[int]:
        """For each of these, the greatest of any rank. It costs half as much as `gather`."""
        self._begin(purpose)
        result = torch.tensor(numbers, device="cpu")
        with self.waiting(purpose):
            self.call(dist.all_reduce, result, dist.ReduceOp.MAX)
        return result.tolist()

    def require_in_step(self, action: str) -> None:
        """Fail unless every rank is about to do the same. It waits for their hosts, and no device.

        Call it before a reduction: collectives pair up by their order alone, whatever they carry.
        """
        if self.size == 1:
            return
        digest = int.from_bytes(hashlib.sha256(action.encode()).digest()[:7])
        if self.greatest([digest, -digest], action) != [digest, -digest]:
            first, *others = self.gather(action, "compare reductions")
            index = next(index for index, other in enumerate(others) if other != first)
            self.health.fail(
                f"the ranks are out of step: rank {self.members[0]} is at {first}, but rank "
                f"{self.members[index + 1]} is at {others[index]}. Every rank must make the same "
                "calls in the same order"
            )
            self.health.raise_if_failed()

    def attempt(self, action: Callable[[], T], purpose: str) -> T:
        """Run `action` on every rank. If it fails on one, it raises on all. Also a barrier."""
        failure: Exception | None = None
        try:
            result = action()
        except (OSError, RuntimeError, MemoryError) as error:
            failure = error
        messages = self.gather(None if failure is None else str(failure), purpose)
        for rank, message in zip(self.members, messages, strict=True):
            if message is not None:
                raise DeviceError(f"rank {rank} could not {purpose}: {message}") from failure
        return result

    def together(self, action: Callable[[], T], purpose: str) -> T:
        """Run `action` on every rank. If one gets an error of ours or a file's, all raise that."""
        try:
            result = action()
        except (OverlapError, OSError) as error:
            self.gather(error, purpose)
            raise
        others: list[Exception | None] = self.gather(None, purpose)
        if first := next(filter(None, others), None):
            raise first
        return result

    def close(self) -> None:
        """Free the group. Involves no other rank."""
        destroy(self.gloo)
        self.gloo = None


def _exists(group: dist.ProcessGroup) -> bool:
    """Whether it has not gone with its world."""
    if not dist.is_initialized():
        return False
    try:
        dist.get_backend(group)
    except ValueError:
        return False
    return True


def destroy(group: dist.ProcessGroup | None) -> None:
    """Destroy a process group, if it is still there."""
    if group is not None and _exists(group):
        dist.destroy_process_group(group)
