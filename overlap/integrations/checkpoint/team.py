"""All ranks of a job, while they save or load: they succeed together or fail together."""

import atexit
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from overlap._torch_private import default_store
from overlap.config import RuntimeConfig
from overlap.distributed.rendezvous import named
from overlap.errors import CheckpointError, OverlapError, first_line
from overlap.runtime.engine import Engine
from overlap.runtime.sharding import Sharded, expert_modules

T = TypeVar("T")

#: After this long a rank says whom it is waiting for.
_REMINDER_SECONDS = 20.0
_LONGEST_POLL_SECONDS = 0.1
_log = logging.getLogger("overlap")


class BackgroundSave(Future[None]):
    """A save in progress. If nobody asks for its error, the next save or load raises it."""

    latest: "BackgroundSave | None" = None

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._process, self._heard = os.getpid(), False
        BackgroundSave.latest = self

    def result(self, timeout: float | None = None) -> None:
        """Wait until the checkpoint is committed, or raise why it was not."""
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait until the save has ended, and return its error."""
        error = super().exception(timeout)
        self._heard = True
        return error

    @staticmethod
    def unheard_error() -> BaseException | None:
        """Wait for this process's last save, and return its error if nobody has seen that yet."""
        save = BackgroundSave.latest
        if save is None or save._heard or save._process != os.getpid():
            return None
        return save.exception()


@atexit.register
def _report_last_save() -> None:
    if error := BackgroundSave.unheard_error():
        _log.error("the last background save failed: %s", error)


class _World:
    """What lasts as long as the default process group."""

    def __init__(self) -> None:
        self._store = dist.PrefixStore("overlap/checkpoints", default_store())
        self._meetings = 0

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        """Our own, since a background save's collectives run beside the program's."""
        return dist.new_group(backend="gloo")

    def meet(self, call: str, engines: Sequence[Engine]) -> None:
        """Wait for all ranks. In the store, an absent one cannot be mistaken for a present one."""
        store, rank, size = self._store, dist.get_rank(), dist.get_world_size()
        timeout = max((e.config.timeout for e in engines), default=RuntimeConfig().timeout)
        number, start, reminded = self._meetings + 1, time.monotonic(), False
        exchange = f"{call} (save or load {number})"
        advice = f"Call overlap.{call} on every rank, and not under `if rank == 0`"
        for engine in engines:
            engine.group.health.begin(exchange)
        try:
            store.set(f"at/{rank}", str(number))
            arrivals = store.add("arrivals", 1)
            while arrivals < number * size:
                waited = time.monotonic() - start
                if waited > timeout:
                    absent = named([other for other in self._absent(number) if other != rank])
                    raise CheckpointError(f"{absent} did not call {call} within {timeout:g} s")
                if waited > _REMINDER_SECONDS and not reminded and rank == 0:
                    _log.warning("waiting for %s. %s", named(self._absent(number)), advice)
                    reminded = True
                for engine in engines if waited > _LONGEST_POLL_SECONDS else ():
                    engine.group.health.look_for_leavers(exchange)
                    engine.group.health.raise_if_failed()
                time.sleep(min(waited / 4, _LONGEST_POLL_SECONDS))
                arrivals = store.add("arrivals", 0)
        except (OverlapError, dist.DistError) as error:
            with suppress(dist.DistError):  # or a later meeting would begin with one rank too few
                store.add("arrivals", -1)
                store.set(f"at/{rank}", "")
            raise CheckpointError(f"{first_line(error)}. {advice}") from None
        self._meetings = number

    def _absent(self, number: int) -> list[int]:
        store, keys = self._store, (f"at/{rank}" for rank in range(dist.get_world_size()))
        return [
            rank
            for rank, key in enumerate(keys)
            if not store.check([key]) or store.get(key) != str(number).encode()
        ]


@functools.cache
def _world(_default_group: object) -> _World:
    return _World()


def reason(error: BaseException) -> str:
    """One line that says what went wrong."""
    plain = isinstance(error, OverlapError | OSError)
    return first_line(error) if plain else f"{type(error).__name__}: {first_line(error)}"


class Team:
    """Made by `gathered`. Each method is called on every rank, and raises on all or on none."""

    def __init__(self, purpose: str, group: dist.ProcessGroup | None) -> None:
        self.group, self._purpose = group, purpose
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def error(self, cause: str, rank: int = 0) -> CheckpointError:
        """What to raise for a failure whose first rank is `rank`."""
        return CheckpointError(f"cannot {self._purpose}: {f'on rank {rank}, ' * (rank > 0)}{cause}")

    def merge(self, value: T, function: Callable[[list[T]], Any]) -> Any:
        """What `function`, on rank 0, makes of all ranks' values."""
        if self.group is None:
            return function([value])
        values: list[Any] = [None] * self.size
        dist.gather_object(value, None if self.rank else values, dst=0, group=self.group)
        merged = [None if self.rank else function(values)]
        dist.broadcast_object_list(merged, src=0, group=self.group)
        return merged[0]

    def each(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank, and return this rank's result."""
        failure = None
        try:
            result = action()
        except Exception as error:  # whatever it is, the other ranks are waiting
            failure = error
        mine = failure and (reason(failure), self.rank)
        if first := self.merge(mine, lambda everyones: next(filter(None, everyones), None)):
            raise self.error(*first) from failure
        return result

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result."""
        result = self.each(lambda: None if self.rank else action())
        return self.merge(result, lambda results: results[0])


@contextmanager
def gathered(call: str, purpose: str, model: nn.Module) -> Iterator[Team]:
    """Wait for the last background save, and until every rank has made the public `call`."""
    several = dist.is_initialized() and dist.get_world_size() > 1
    marks = [Sharded.on(module) for module in expert_modules(model)]
    if several and any(mark.engine.forked for mark in marks):
        raise CheckpointError(f"cannot {purpose}: a forked process is not one of the ranks")
    engines = list({id(m.engine): m.engine for m in marks if not m.engine.forked}.values())
    engines = [engine for engine in engines if not engine.closed]
    for engine in engines:
        engine.check()
    earlier = BackgroundSave.unheard_error()

    def require_same_call(calls: list[str]) -> str | None:
        other = next((rank for rank, theirs in enumerate(calls) if theirs != call), None)
        return None if other is None else f"rank 0 called {call}, but rank {other} {calls[other]}"

    def raise_earlier() -> None:
        if earlier is not None:
            raise CheckpointError(f"the background save before it failed: {earlier}")

    with engines[0].group.naming_absent_ranks() if engines else nullcontext():
        if several:
            _world(dist.group.WORLD).meet(call, engines)
        team = Team(purpose, _world(dist.group.WORLD).group if several else None)
        if mismatch := team.merge(call, require_same_call):
            raise CheckpointError(f"{mismatch}. Make the same calls on every rank")
        team.each(raise_earlier)
        yield team
