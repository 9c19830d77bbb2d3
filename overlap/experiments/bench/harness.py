"""Runs one subject under one set of settings after another, and gets over those that fail."""

import gc
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch

from overlap.config import CHANGEABLE, KNOBS, BenchConfig, RuntimeConfig
from overlap.distributed import Group, Health
from overlap.errors import ConfigError, ExchangeError, OverlapError
from overlap.experiments.bench.step import SERIAL, serial_movers
from overlap.experiments.bench.subject import Subject
from overlap.experiments.bench.table import Timing
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.wrappers import collectives, in_lockstep
from overlap.runtime import Runtime
from overlap.runtime.runtime import reconnect

T = TypeVar("T")
#: `expert_grads` changes a step's results and not its time, so it stays as the runtime has it.
SEARCHED = tuple(key for key in CHANGEABLE if key != "expert_grads")
#: A baseline keeps `gemm`, or its speed-up would be that of other kernels and not of the overlap.
USUAL_KNOBS = RuntimeConfig().model_dump(include=set(KNOBS) - {"gemm"})


class Failed(OverlapError):
    """Some settings have failed. Every rank raises it, and the runtime works again."""


class Broken(Failed):
    """The same, but the step no longer runs under any settings."""


class OutOfStep(ExchangeError):
    """Some settings have failed, and the runtime with them. Every rank raises it."""


@contextmanager
def second_channel(runtime: Runtime) -> Iterator[Group]:
    """All ranks, in a group that still works when the runtime has failed."""
    health = Health(runtime.device, 2 * runtime.config.timeout)
    try:
        group = Group(health)
        try:
            yield group
        finally:
            health.close()  # first, so that nobody takes this rank for dead
            group.close()
    finally:
        health.close()


class _Outcome(NamedTuple):
    error: str | None
    #: Whether the error may only echo another rank's.
    echo: bool
    collectives: dict[str, int]
    captured: bool


def _first_cause(outcomes: list[_Outcome]) -> str | None:
    errors = {rank: one.error for rank, one in enumerate(outcomes) if one.error and not one.echo}
    for rank, error in errors.items():
        return error if len(errors) == len(outcomes) else f"rank {rank}: {error}"
    return next((one.error for one in outcomes if one.error), None)


def _obstacle(outcomes: list[_Outcome]) -> str | None:
    """What rules a recovery out."""
    if any(one.captured for one in outcomes):
        return "a CUDA graph still uses the runtime's buffers"
    counts: dict[str, int] = {}
    if any(counts.setdefault(at, n) != n for one in outcomes for at, n in one.collectives.items()):
        return "the step has left the ranks at different collectives of its own, such as DDP's"
    return None


class Harness:
    """Every rank makes the same calls. They agree on failures through `group`."""

    def __init__(self, subject: Subject, bench: BenchConfig, group: Group) -> None:
        self.subject, self.runtime, self.bench, self.group = subject, subject.runtime, bench, group
        #: The last settings under which all went well.
        self._safe = self.plain_serial(self.runtime.config)
        self._expects = False
        #: The shortest step that has been timed, in seconds.
        self._shortest: float | None = None
        self._details = ""

    @staticmethod
    def plain_serial(settings: RuntimeConfig) -> RuntimeConfig:
        """The serial schedule with the same work, GEMM and link, whatever the other knobs."""
        return settings.changed(USUAL_KNOBS | SERIAL)

    def use(self, settings: RuntimeConfig) -> None:
        """Give the runtime these."""
        wanted = settings.model_dump(include=set(SEARCHED))
        if wanted != self.runtime.config.model_dump(include=set(SEARCHED)):
            self.runtime.configure(**wanted)

    def check(self, settings: RuntimeConfig) -> None:
        """Run the step under them, and raise if it is wrong. They stay in use."""
        with in_lockstep(self.runtime):
            if not self._expects:
                self.use(self.plain_serial(settings))
                self.subject.expect()
                self._expects = True
            self.use(settings)
            self.subject.check()

    def time(
        self, variants: Mapping[str, tuple[RuntimeConfig, Variant]], rounds: int | None = None
    ) -> dict[str, Timing]:
        """Each under its own settings, in turn. A change of settings is not timed."""
        changes: dict[str, Any] = {"rounds": rounds or self.bench.rounds}
        steps = [name for name, (_, one) in variants.items() if one == self.subject.step]
        if len(steps) == len(variants) and (self._shortest or 0) > self.bench.seconds / 1.5:
            changes["seconds"] = 0  # no step fits twice, so none is run to find that out
        times = interleave(
            {name: variant for name, (_, variant) in variants.items()},
            self.bench.model_copy(update=changes),
            self.runtime,
            before=lambda name: self.use(variants[name][0]),
        )
        self._shortest = min((times[name].median / 1e3 for name in steps), default=None)
        return times

    def serial(self, settings: RuntimeConfig) -> RuntimeConfig:
        """The serial schedule with its best mover. The subject takes its baselines under it."""
        plain, step = self.plain_serial(settings), self.subject.step
        paced = [plain.changed(mover) for mover in serial_movers(self.runtime)]
        best = paced[0]
        if len(paced) > 1:
            self.check(best)
            times = self.time({str(number): (one, step) for number, one in enumerate(paced)})
            best = paced[int(min(times, key=lambda name: times[name].median))]
        self.check(best)
        self.subject.take_baselines(self.bench)
        return best

    def attempt(self, settings: RuntimeConfig, action: Callable[[], T]) -> T:
        """Use the settings and run `action`. If it fails on any rank, all raise `Failed`.

        If the runtime cannot be mended, they raise `OutOfStep`.
        """
        try:
            self.use(settings)
        except ConfigError as error:  # which every rank has raised, with nothing changed
            raise Failed(str(error)) from None
        results: list[T] = []
        if (cause := self._run(lambda: results.append(action()))) is None:
            self._safe = settings
            return results[0]
        details = self._details
        self.use(self._safe)
        with in_lockstep(self.runtime):
            again = self._run(self.subject.step)
        if again is None:
            raise Failed(cause)
        also = "" if again == cause else f". After that the step did not run at all: {again}"
        broken = Broken(cause + also)
        broken.add_note(details)
        raise broken

    def _run(self, action: Callable[[], object]) -> str | None:
        """The first cause of a failure on any rank, from which the runtime has then recovered."""
        runtime, error, echo, self._details = self.runtime, None, False, ""
        before = collectives(runtime)
        try:
            action()
            runtime.check()
        except Exception as raised:
            if runtime.engine.closed:
                raise
            runtime.engine.give_up(raised)  # or the others would wait for this rank
            with suppress(ExchangeError):
                runtime.engine.group.health.raise_if_failed()  # it needs no reminder
            plain = isinstance(raised, OverlapError | RuntimeError) and str(raised)
            error, echo = plain or repr(raised), isinstance(raised, ExchangeError)
            self._details = traceback.format_exc()
        begun = {at: count - before[at] for at, count in collectives(runtime).items()}
        mine = _Outcome(error, echo, begun, runtime.transport.health.captured)
        outcomes = self.group.gather(mine, "end a trial")
        if (cause := _first_cause(outcomes)) is None:
            return None
        if obstacle := _obstacle(outcomes):
            raise OutOfStep(f"{cause}. The experiment cannot go on, since {obstacle}")
        self.subject.recover()
        gc.collect()
        reconnect(runtime)
        torch.cuda.empty_cache()
        return cause
