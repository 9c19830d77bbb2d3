"""Searches the overlap's settings, one after another, against the best so far."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from overlap.a2a.host import HOST_BYTES_IN_FLIGHT
from overlap.config import Config
from overlap.errors import ExchangeError, OverlapError
from overlap.experiments.bench.table import Timing
from overlap.experiments.bench.timing import interleave
from overlap.experiments.sweep.harness import Harness
from overlap.schedulers.costs import BUDGETS

#: A candidate has to be this much faster, so that noise does not decide.
_MARGIN = 0.005
#: Along a ladder, the search turns back after this many steps in a row that gained nothing.
_PATIENCE = 2
#: A candidate that leads after the first rounds has to lead again in the second: of many that are
#: no better, one would lead by chance.
_ROUNDS = (3, 7)


@dataclass(frozen=True)
class Trial:
    """A candidate beside the best before it."""

    key: str
    value: Any
    ms: Timing | None
    best_ms: Timing | None
    #: The best config after this trial.
    best: Config
    error: str | None = None


def _ladders(harness: Harness) -> Iterator[tuple[str, list[Any]]]:
    """Each key with its values in order, in the order in which they are searched."""
    on_gpu, transport = harness.base.device.type == "cuda", harness.base.transport
    budgets = [("comm_sms", list(BUDGETS))] * on_gpu
    tiles = [("gemm_tile", [256, 128])] * (
        harness.experts.path.name == "hopper" and not harness.workload.fp8_experts
    )
    if transport.ranks == 1:
        yield from tiles
        return
    yield from budgets
    yield "chunks", [1, 2, 4, 8, 16]
    if on_gpu:
        yield "partition", ["green", "cap"]
    if on_gpu and transport.staged:
        usual = HOST_BYTES_IN_FLIGHT
        yield "bytes_in_flight", [usual * 2 // 3, None, usual * 3 // 2, 2 * usual]
    if on_gpu and "blocks" in harness.config.bench.tables:
        yield "confine_dense", [False, "auto", True]
    yield from tiles
    yield from budgets  # the best one depends on the rest
    yield "schedule", ["serial", "paired"]


class Search:
    """Every rank runs it. Times are the slowest rank's, so all take the same decisions."""

    def __init__(self, config: Config, harness: Harness) -> None:
        self.best, self._harness = config.model_copy(update={"sweep": {}}), harness
        if self.best.runtime.schedule == "serial":  # under which no other setting matters
            self.best = self.best.updated({"runtime.schedule": "paired"})
        self._deadline = time.monotonic() + config.tune.seconds
        self._heats = [config.bench.model_copy(update={"rounds": count}) for count in _ROUNDS]
        self._tried = [self.best]
        self.out_of_time = False
        #: Whether `best` is known to give right results.
        self.checked = False

    def trials(self) -> Iterator[Trial]:
        """Climb each ladder downwards from the best so far, and then upwards."""
        with ExitStack() as self._held:
            self._settle_automatic_choices()
            _, self._step = self._held.enter_context(self._harness.running(self.best))
            self.checked = True
            for key, values in _ladders(self._harness):
                start = getattr(self.best.runtime, key)
                at = values.index(start) if start in values else len(values) // 2
                for direction in (values[at::-1], values[at + 1 :]):
                    yield from self._climb(key, direction)

    def _settle_automatic_choices(self) -> None:
        """The search starts from what the model picks for this workload."""
        asked = self.best.runtime
        if "auto" not in (asked.comm_sms, asked.chunks):
            return
        with self._harness.running(self.best) as (runtime, _):
            picks = (runtime.partition.asked_sms, runtime.engine.automatic.overlapped_chunks)
        sms, chunks = self._harness.base.engine.group.gather(picks, "agree where to start")[0]
        self.best = self.best.updated({"runtime.comm_sms": sms, "runtime.chunks": chunks})
        self._tried = [self.best]

    def _climb(self, key: str, values: list[Any]) -> Iterator[Trial]:
        misses = 0
        for value in values:
            try:
                candidate = self.best.updated({f"runtime.{key}": value})
            except OverlapError:
                continue
            if candidate in self._tried or misses == _PATIENCE:
                continue
            if value != "serial" and self._is_late():  # never recommend an overlap that loses
                continue
            self._tried.append(candidate)
            trial = self._try(key, value, candidate)
            misses = 0 if trial.best is candidate else misses + 1
            yield trial

    def _is_late(self) -> bool:
        late = self._harness.base.engine.group.gather(
            time.monotonic() > self._deadline, "look at the clock"
        )
        self.out_of_time = late[0]
        return self.out_of_time

    def _try(self, key: str, value: Any, candidate: Config) -> Trial:
        try:
            with ExitStack() as stack:
                runtime, step = stack.enter_context(self._harness.running(candidate))
                for heat in self._heats:
                    times = interleave({"new": step, "old": self._step}, heat, runtime)
                    if times["new"].median >= times["old"].median * (1 - _MARGIN):
                        break
                else:
                    self._held.close()
                    self._held.push(stack.pop_all())
                    self.best, self._step = candidate, step
        except (OverlapError, RuntimeError, MemoryError) as error:
            # Our errors come on every rank. After any other, several ranks are out of step.
            agreed = isinstance(error, OverlapError) or self._harness.base.world_size == 1
            if isinstance(error, ExchangeError) or not agreed:
                raise
            return Trial(key, value, None, None, self.best, str(error) or repr(error))
        return Trial(key, value, times["new"], times["old"], self.best)
