"""Measures a sweep's points, one after another."""

import gc
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from overlap import config_file
from overlap.config import Config
from overlap.distributed import rendezvous
from overlap.errors import OverlapError
from overlap.experiments import routing, timeline
from overlap.experiments.bench import setting
from overlap.experiments.bench.parts import Transfers
from overlap.experiments.bench.timing import interleave
from overlap.experiments.sweep.harness import Harness, without_knobs
from overlap.experiments.sweep.results import Log, Result
from overlap.runtime import Runtime

#: A point during which the process has ended this often is taken to be the cause.
_MOST_STARTS = 2
_DEADLY = "the process ended here, twice"


class _Bench:
    """A harness with its baselines."""

    def __init__(self, harness: Harness) -> None:
        self.harness = harness
        self._serial, self._pytorch_ms = harness.serial(), harness.pytorch_ms()

    def measure(self, config: Config, point: Result) -> Result:
        """The baselines are timed again beside each point, since a GPU's clock drifts."""
        harness, workload = self.harness, self.harness.workload
        with harness.running(config) as (runtime, step):
            variants = {"overlapped": step, "serial": self._serial, "compute": harness.compute}
            experts = harness.experts.with_tile(config.runtime.gemm_tile)
            variants["experts"] = partial(experts.on_lane, runtime.engine.lanes)
            if runtime.transport.ranks > 1:
                transfers = Transfers(workload, runtime, config.model.num_experts)
                variants["transfers"] = transfers.there_and_back
            times = interleave(variants, config.bench, runtime)
            link = times.get("transfers")
            figures = {
                "setting": setting.of(runtime),
                "times": times,
                "pytorch_ms": self._pytorch_ms,
                "link_gb_s": link and link.per_second(sum(transfers.bytes.values()) / 1e9),
                "gemm_tflop_s": times["experts"].per_second(workload.flops / 1e12),
                "timeline": timeline.of(step, runtime),
            }
        return point.model_copy(update=figures)


def points(config: Config, job: Runtime) -> list[tuple[Config, Result]]:
    """Each distinct point, with a result that has no figures yet, grouped by harness."""
    found = {}
    card = job.engine.group.gather(setting.card(job.device), "name the card")[0]
    for swept, settings in config_file.sweep_points(config):
        values = settings.model_dump(mode="json")
        # Only what differs from the defaults, so that a new key in a later release changes nothing.
        same = settings.model_dump_json(exclude_defaults=True, exclude={"cluster", "tune"})
        if trace := routing.fingerprint(settings):
            same += f" {trace}"
        key = hashlib.sha256(f"{same} {card} {job.world_size}".encode()).hexdigest()[:16]
        found[key] = settings, Result(key=key, sweep=settings.values_of(swept), config=values)
    by_rig: dict[str, list[tuple[Config, Result]]] = {}
    for settings, point in found.values():
        by_rig.setdefault(without_knobs(settings).model_dump_json(), []).append((settings, point))
    return [point for group in by_rig.values() for point in group]


class Sweep:
    """Every rank makes it and runs it. Rank 0 keeps the log."""

    def __init__(self, config: Config, job: Runtime, folder: Path) -> None:
        self.points, self._job = points(config, job), job
        log = job.engine.group.gather(Log(folder) if job.rank == 0 else None, "read the results")[0]
        assert log is not None
        self._log, self._add = log, log.add if job.rank == 0 else log.note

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

    def run(self) -> Iterator[Result]:
        """Measure the points that are `left`."""
        bench, add = None, self._add
        with ExitStack() as held:
            for config, point in self.left():
                if self._log.unfinished[point.key] >= _MOST_STARTS:
                    result = point.model_copy(update={"error": _DEADLY})
                else:
                    add(point)
                    try:
                        if bench is None or bench.harness.config != without_knobs(config):
                            bench = None
                            _release(held)
                            bench = _Bench(held.enter_context(Harness(config)))
                        result = bench.measure(config, point)
                    except (OverlapError, RuntimeError, MemoryError) as error:
                        held.__exit__(type(error), error, None)  # which tells the other ranks
                        result = point.model_copy(update={"error": str(error) or repr(error)})
                    except KeyboardInterrupt:
                        add(point.model_copy(update={"error": "interrupted"}))
                        raise
                    errors = self._job.engine.group.gather(result.error, "end a point")
                    if first := next(filter(None, errors), None):
                        result, bench = point.model_copy(update={"error": first}), None
                        _release(held)
                        rendezvous.end_job_at_exit(0)  # every rank has got over it
                add(result)
                yield result


def _release(held: ExitStack) -> None:
    held.close()
    gc.collect()
    torch.cuda.empty_cache()
