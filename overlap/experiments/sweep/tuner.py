"""Searches the overlap's settings, one after another, against the best so far."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from overlap.config import RuntimeConfig
from overlap.errors import ConfigError
from overlap.experiments.bench.harness import Broken, Failed, Harness
from overlap.experiments.bench.table import Timing
from overlap.experts.reference import has_grouped_gemm
from overlap.runtime import Runtime
from overlap.runtime.sharding import Sharded
from overlap.schedulers.costs import BUDGETS, PCIE

#: A candidate has to be this much faster, so that noise does not decide.
_MARGIN = 0.005
#: Along a ladder, the search turns back after this many steps in a row that gained nothing.
_PATIENCE = 2
#: A candidate that leads after the first rounds has to lead again in the second: of many that are
#: no better, one would lead by chance.
_ROUNDS = (3, 7)

Ladder = tuple[str, list[Any]]


@dataclass(frozen=True)
class Trial:
    """A candidate beside the best before it."""

    key: str
    value: Any
    ms: Timing | None = None
    best_ms: Timing | None = None
    kept: bool = False
    error: str | None = None

    def __str__(self) -> str:
        outcome = (self.error or "it runs").splitlines()[0]
        if self.ms and self.best_ms:
            outcome = f"{self.ms.median:.2f} ms against {self.best_ms.median:.2f}"
        return f"{self.key}={self.value}: {outcome}{', kept' * self.kept}"


def _leads(new: Timing, old: Timing, in_fast_rounds_too: bool) -> bool:
    """A busy host slows rounds at random, which moves a median far more than the fast rounds."""
    pairs = [(new.median, old.median)] + [(new.usual_low, old.usual_low)] * in_fast_rounds_too
    return all(ours < theirs * (1 - _MARGIN) for ours, theirs in pairs)


def _gemm_ladders(runtime: Runtime) -> Iterator[Ladder]:
    """PyTorch's grouped GEMM may beat the portable kernels, but no CUDA graph can capture it."""
    marks = filter(None, map(Sharded.of, runtime.engine.modules))
    paths = {mark.path.name for mark in marks if mark.path and not mark.quantized}
    if "hopper" in paths:
        yield "gemm_tile", [256, 128]
    rival = "portable" in paths and has_grouped_gemm(runtime.device)
    if rival and not runtime.config.capacity_factor:
        yield "gemm", ["torch"]


def _ladders(runtime: Runtime, pairs: bool) -> Iterator[Ladder]:
    """Each key with its values, in the order of the search. The step has run, and maybe in `pairs`.

    A new knob needs its ladder here, and its name in `config.KNOBS`.
    """
    on_gpu, transport = runtime.device.type == "cuda", runtime.transport
    budgets, gemms = [("comm_sms", [0, *BUDGETS])] * on_gpu, list(_gemm_ladders(runtime))
    if transport.ranks == 1:
        yield from gemms
        return
    yield from budgets
    yield "chunks", [1, 2, 4, 8, 16]
    if on_gpu:
        yield "partition", ["green", "cap"]
    if on_gpu and (link := transport.link) and link.bytes_in_flight:
        if transport.has_movers:
            yield "mover", ["sms" if link.mover == "copy_engines" else "copy_engines"]
        usual = link.bytes_in_flight
        yield "bytes_in_flight", [usual * 2 // 3, None, usual * 3 // 2, 2 * usual]
    if on_gpu and pairs:
        yield "confine_dense", [not runtime.engine.confines_dense]
    yield from gemms
    yield from budgets  # the best one depends on the rest
    if pairs:
        yield "schedule", ["chunked"]
    yield "schedule", ["serial"]


class Search:
    """Every rank runs it. Times are the slowest rank's, so all take the same decisions."""

    def __init__(self, harness: Harness, start: RuntimeConfig, seconds: float) -> None:
        self._harness, self._deadline = harness, time.monotonic() + seconds
        #: The fastest settings so far, once some are known to give right results.
        self.best: RuntimeConfig | None = None
        #: What the candidates differ from in one key. Under `serial` no other key would matter.
        self._around = start.changed({"schedule": "paired"})
        self._tried: set[RuntimeConfig] = set()
        self._longest_trial = 0.0
        self.out_of_time = False

    def trials(self) -> Iterator[Trial]:
        """Climb each ladder downwards from the best so far, and then upwards."""
        harness = self._harness
        pairs_before = harness.runtime.engine.interleaver.pairs_run
        yield from self._start()
        pairs = harness.runtime.engine.interleaver.pairs_run > pairs_before
        ladders = list(_ladders(harness.runtime, pairs))
        for key, values in harness.group.gather(ladders, "agree what to search")[0]:
            start = getattr(self._around, key)
            at = values.index(start) if start in values else len(values) // 2
            for direction in (values[at::-1], values[at + 1 :]):
                yield from self._climb(key, direction)

    def _start(self) -> Iterator[Trial]:
        """From what `auto` picks for this step. Should that fail, serial is the one to beat."""
        harness = self._harness
        try:
            harness.attempt(self._around, self._settle_automatic_choices)
            self.best = self._around
        except Broken:
            raise
        except Failed as error:
            yield Trial("schedule", self._around.schedule, error=str(error))
            serial = harness.plain_serial(self._around)
            harness.attempt(serial, partial(harness.check, serial))
            self.best = serial
            yield Trial("schedule", "serial", kept=True)
        self._tried = {self._around, self.best}

    def _settle_automatic_choices(self) -> None:
        harness, runtime = self._harness, self._harness.runtime
        harness.check(self._around)
        if "auto" in (self._around.comm_sms, self._around.chunks):
            picks = (runtime.partition.asked_sms, runtime.engine.automatic.overlapped_chunks)
            sms, chunks = runtime.engine.group.gather(picks, "agree where to start")[0]
            none = {"mover": "copy_engines"} if sms == 0 and self._around.comm_sms else {}
            self._around = self._around.changed({"comm_sms": sms, "chunks": chunks, **none})
            harness.check(self._around)

    def _climb(self, key: str, values: list[Any]) -> Iterator[Trial]:
        misses = 0
        for value in values:
            try:
                candidate = self._around.changed({key: value} | self._needed_with(key, value))
            except ConfigError:
                continue
            if candidate in self._tried or misses == _PATIENCE:
                continue
            if value != "serial" and self._is_late():  # never recommend an overlap that loses
                continue
            self._tried.add(candidate)
            start, trial = time.monotonic(), self._try(key, value, candidate)
            self._longest_trial = max(self._longest_trial, time.monotonic() - start)
            if trial.kept:
                self.best = self._around = candidate
            misses = 0 if trial.kept else misses + 1
            yield trial

    def _needed_with(self, key: str, value: Any) -> dict[str, Any]:
        """SMs cannot move rows on a budget of none."""
        lacks_sms = (key, value, self._around.comm_sms) == ("mover", "sms", 0)
        return {"comm_sms": PCIE.full_sms} if lacks_sms else {}

    def _is_late(self) -> bool:
        """Whether there might be no time for another candidate, and then for `serial`."""
        late = time.monotonic() + 2 * self._longest_trial > self._deadline
        self.out_of_time = self._harness.group.gather(late, "look at the clock")[0]
        return self.out_of_time

    def _try(self, key: str, value: Any, candidate: RuntimeConfig) -> Trial:
        harness, step, best = self._harness, self._harness.subject.step, self.best
        assert best is not None

        def compare() -> Trial:
            harness.check(candidate)
            for rounds in _ROUNDS:
                times = harness.time({"new": (candidate, step), "old": (best, step)}, rounds)
                strict = rounds == _ROUNDS[-1] and value != "serial"
                if not (kept := _leads(times["new"], times["old"], strict)):
                    break
            return Trial(key, value, times["new"], times["old"], kept)

        try:
            return harness.attempt(candidate, compare)
        except Broken:
            raise
        except Failed as error:
            return Trial(key, value, error=str(error))
