"""Measures a sweep's points, one after another."""

import functools
import gc
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from overlap import config_file
from overlap.config import Config, RuntimeConfig
from overlap.distributed import Group, rendezvous
from overlap.errors import OverlapError
from overlap.experiments import loads, named_model, routing, timeline
from overlap.experiments.bench import setting
from overlap.experiments.bench.harness import USUAL_KNOBS, Broken, Failed, Harness, OutOfStep
from overlap.experiments.sweep.results import Log, Result
from overlap.experiments.trace.account import account_on
from overlap.runtime import Runtime

#: A point during which the process has ended this often is taken to be the cause.
_MOST_STARTS = 2
_DEADLY = "the process ended here, twice"


@dataclass(frozen=True)
class Job:
    """Who runs an experiment, and on what."""

    #: All ranks. It outlives a failure of the subject's runtime.
    group: Group
    device: torch.device
    folder: Path
    #: Gives a harness for a config, and for all others that differ only in knobs and the link.
    open: Callable[[Config], AbstractContextManager[Harness]]
    #: For a subject that no config describes, a name that no other run has. Such a subject cannot
    #: be built again, and earlier points tell nothing of it.
    own_step: str | None = None

    @property
    def sections(self) -> tuple[str, ...] | None:
        """Those of the config that mean something, and are stored; None for all."""
        return ("runtime", "sweep") if self.own_step else None

    def lead(self, action: Callable[[], object], purpose: str) -> None:
        """Rank 0 alone touches the files. All ranks get its error."""
        self.group.together(action if self.group.rank == 0 else lambda: None, purpose)


def _subject_of(config: Config) -> str:
    """Equal for configs that can share a harness."""
    usual = {f"runtime.{key}": value for key, value in USUAL_KNOBS.items()}
    return config.updated(usual | {"runtime.link_gb_s": None}).model_dump_json()


def _wire_ms(runtime: Runtime) -> np.ndarray:
    """How long each of a mirror's links would take over all that has been sent; 0 with no rate."""
    config, sent = runtime.config, runtime.counters.bytes_sent
    rates = {"node": config.link_gb_s, "network": config.network_gb_s}
    return np.array([sent[link] / rate / 1e6 if rate else 0 for link, rate in rates.items()])


class _Bench:
    """A harness with the baselines of one link."""

    def __init__(self, harness: Harness) -> None:
        self.harness = harness
        self._serial: dict[RuntimeConfig, RuntimeConfig] = {}

    def measure(self, config: Config, point: Result) -> Result:
        """Serial is timed again beside each point, since a GPU's clock drifts."""
        harness, settings = self.harness, config.runtime
        subject, runtime = harness.subject, harness.runtime
        if (link := harness.plain_serial(settings)) not in self._serial:
            self._serial = {}  # the subject keeps one link's baselines, and may fail half way
            self._serial = {link: harness.serial(settings)}
        harness.check(settings)
        steps = {
            "overlapped": (settings, subject.step),
            "serial": (self._serial[link], subject.step),
        }
        parts = {name: (settings, part) for name, part in subject.parts().items()}
        figures = subject.figures(harness.time(steps | parts))

        harness.use(settings)
        before = _wire_ms(runtime)
        trace = timeline.traced(subject.step, runtime)
        spans = trace.spans()
        # Under a capacity the host does not know the bytes.
        if wire := float(max(_wire_ms(runtime) - before)) / timeline.STEPS:
            maths = figures["times"]["compute"].median
            figures["bound_ms"] = sum(
                max(maths * part.maths, wire * part.traffic) for part in subject.stretches(spans)
            )
        if settings.network_gb_s and "transfers" in parts:
            before = _wire_ms(runtime)
            parts["transfers"][1]()
            wire = float(max(_wire_ms(runtime) - before))
            figures["link_busy"] = wire / figures["times"]["transfers"].median
        if runtime.transport.ranks > 1:
            figures["exposed_ms"] = account_on(runtime.engine, spans).exposed_total
            figures["loads"] = loads.balance_on(runtime.engine, trace.calls)
        about = {"subject": subject.kind, "setting": setting.of(runtime), "timeline": spans}
        return point.model_copy(update=figures | about)


def points(config: Config, job: Job) -> list[tuple[Config, Result]]:
    """Each distinct point, with a result that has no figures yet, grouped by subject and link."""
    card = job.group.gather(setting.card(job.device), "name the card")[0]
    found, fingerprint = {}, functools.cache(named_model.fingerprint)
    for swept, settings in config_file.sweep_points(config):
        values = settings.model_dump(mode="json", include=set(job.sections or Config.model_fields))
        # Only what differs from the defaults, so that a new key in a later release changes nothing.
        same = settings.model_dump_json(exclude_defaults=True, exclude={"cluster", "tune"})
        for more in (routing.fingerprint(settings), fingerprint(settings.model), job.own_step):
            same += f" {more}" if more else ""
        key = hashlib.sha256(f"{same} {card} {job.group.size}".encode()).hexdigest()[:16]
        found[key] = settings, Result(key=key, sweep=settings.values_of(swept), config=values)
    groups: dict[str, dict[float | None, list[tuple[Config, Result]]]] = {}
    for settings, point in found.values():
        by_link = groups.setdefault(_subject_of(settings), {})
        by_link.setdefault(settings.runtime.link_gb_s, []).append((settings, point))
    return [point for by_link in groups.values() for some in by_link.values() for point in some]


class Sweep:
    """Every rank makes it and runs it. Rank 0 keeps the log."""

    def __init__(self, config: Config, job: Job) -> None:
        self.points, self._job, logs = points(config, job), job, list[Log]()
        job.lead(lambda: logs.append(Log(job.folder)), "read the results")
        (self._log,) = job.group.gather(logs, "share the results")[0]
        self._bench: _Bench | None = None
        self._subject = ""

    @property
    def results(self) -> list[Result]:
        """Of the points that have ended, now or before."""
        ended = self._log.ended
        return [
            ended[point.key].model_copy(update={"sweep": point.sweep, "config": point.config})
            for _, point in self.points
            if point.key in ended
        ]

    def left(self) -> list[tuple[Config, Result]]:
        """New points, and then failed ones. Deadly ones wait for a run that has no others."""
        ended, unfinished = self._log.ended, self._log.unfinished
        new = [pair for pair in self.points if pair[1].key not in ended]
        busy = new or any(unfinished[point.key] for _, point in self.points)
        return new + [
            (config, point)
            for config, point in self.points
            if point.key in ended
            and (error := ended[point.key].error)
            and (error != _DEADLY or unfinished[point.key] or not busy)
        ]

    def _add(self, result: Result) -> None:
        self._job.lead(partial(self._log.add, result), "write a point")
        if self._job.group.rank > 0:
            self._log.note(result)

    def run(self) -> Iterator[Result]:
        """Measure the points that are `left`."""
        with ExitStack() as held:
            for config, point in self.left():
                if self._log.unfinished[point.key] >= _MOST_STARTS:
                    self._add(result := point.model_copy(update={"error": _DEADLY}))
                    yield result
                    continue
                self._add(point)
                try:
                    result = self._measure(config, point, held)
                except Failed as error:
                    result = point.model_copy(update={"error": str(error)})
                    if isinstance(error, Broken) and self._job.own_step:
                        self._add(result)
                        raise
                    self._subject = "" if isinstance(error, Broken) else self._subject
                except (KeyboardInterrupt, OutOfStep) as error:  # the others may have gone
                    if self._job.group.rank == 0:
                        self._log.add(
                            point.model_copy(update={"error": str(error) or "interrupted"})
                        )
                    raise
                self._add(result)
                yield result

    def _measure(self, config: Config, point: Result, held: ExitStack) -> Result:
        bench = self._bench_for(config, held)
        return bench.harness.attempt(config.runtime, partial(bench.measure, config, point))

    def _bench_for(self, config: Config, held: ExitStack) -> _Bench:
        """The last point's, if it has the same subject."""
        if self._bench is None or self._subject != _subject_of(config):
            self._release(held)
            failure = None
            try:
                self._bench = _Bench(held.enter_context(self._job.open(config)))
            except (OverlapError, RuntimeError, MemoryError) as error:
                failure = str(error) or repr(error)
            if first := next(
                filter(None, self._job.group.gather(failure, "build a subject")), None
            ):
                self._release(held)
                rendezvous.end_job_at_exit(0)  # every rank has got over it
                raise Failed(first)
            self._subject = _subject_of(config)
        assert self._bench is not None
        return self._bench

    def _release(self, held: ExitStack) -> None:
        self._bench = None
        held.close()
        gc.collect()
        torch.cuda.empty_cache()
