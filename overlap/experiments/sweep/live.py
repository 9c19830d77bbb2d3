"""Sweeps and searches on the user's own step and runtime."""

import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from overlap import config_file
from overlap.config import KNOBS, Config, RuntimeConfig
from overlap.config_errors import SettingError
from overlap.errors import ConfigError, InputError, OverlapError
from overlap.experiments import folder
from overlap.experiments.bench.harness import SEARCHED, Harness, second_channel
from overlap.experiments.sweep import session
from overlap.experiments.sweep.runner import Job
from overlap.experiments.sweep.user_step import leaving_no_trace
from overlap.runtime import Runtime
from overlap.runtime.runtime import reconnect

Step = Callable[[], object]
Out = str | os.PathLike[str] | None
Grid = Mapping[str, Any] | str | os.PathLike[str]
#: The hardware queues that keep the streams of all budgets apart.
CONNECTIONS = 32


def _agreed(step: Step, runtime: Runtime, out: Out, read: Callable[[], Config]) -> Config:
    """Check the arguments. Whatever one rank finds wrong, all raise."""

    def check() -> Config:
        if not callable(step):
            raise InputError(f"step must be a function of no arguments, not {type(step).__name__}")
        if not isinstance(out, str | os.PathLike | None):
            raise InputError(f"out must be a folder's path, not {type(out).__name__}")
        return read()

    runtime.configure()  # which refuses a runtime that is closed, has failed or is inside a step
    group = runtime.engine.group
    config = group.together(check, "check the experiment's arguments")
    group.require_same(config.model_dump(mode="json"))
    return config


@contextmanager
def _job(name: str, step: Step, runtime: Runtime, config: Config, out: Out) -> Iterator[Job]:
    """However it ends, a runtime that still works has its settings back."""
    before, queues = runtime.config, os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")
    if runtime.rank == 0:
        print(f"overlap.{name} calls step many times, under one setting after another", flush=True)
    if runtime.rank == 0 and runtime.device.type == "cuda" and queues != str(CONNECTIONS):
        warnings.warn(
            "each budget has streams of its own, and two that share a hardware queue take turns. "
            f"For fair times, start the program with CUDA_DEVICE_MAX_CONNECTIONS={CONNECTIONS}",
            stacklevel=1,
        )
    with second_channel(runtime) as group, leaving_no_trace(step, runtime) as subject:
        where = folder.agreed(name, None if out is None else Path(out), group)
        run = group.gather(uuid.uuid4().hex, "name the run")[0]
        harness = Harness(subject, config.bench, group)
        try:
            yield Job(group, runtime.device, where, lambda _: nullcontext(harness), run)
        except BaseException as error:
            _restore(runtime, before, error)
            raise
        harness.use(before)
    torch.cuda.empty_cache()  # the allocator has kept memory for each budget's streams
    if runtime.rank == 0:
        print(f"step was called {subject.calls} times", flush=True)


def _restore(runtime: Runtime, settings: RuntimeConfig, error: BaseException) -> None:
    """All ranks have raised our errors and a file's. After Ctrl-C, only a single one can go on."""
    health, alone = runtime.transport.health, runtime.world_size == 1
    if runtime.engine.closed or not (alone or isinstance(error, OverlapError | OSError)):
        return
    if health.failure is not None:
        if not alone or health.captured:
            return
        reconnect(runtime)
    runtime.configure(**settings.model_dump())


def tune(step: Step, runtime: Runtime, out: Out, seconds: float) -> dict[str, Any]:
    """See `overlap.tune`."""
    given = {"runtime": runtime.config.model_dump(), "tune": {"seconds": seconds}}
    config = _agreed(step, runtime, out, lambda: Config.parse(given))
    with _job("tune", step, runtime, config, out) as job:
        best = session.tune(config, job).model_dump(include=set(KNOBS))
    runtime.configure(**best)
    return best


def _sweep_config(runtime: Runtime, grid: Grid, timing: Mapping[str, Any]) -> Config:
    bench = {}
    if isinstance(grid, str | os.PathLike):
        file = config_file.load(grid, base={"runtime": runtime.config.model_dump(mode="json")})
        grid, bench = file.sweep, file.bench.model_dump(include=set(timing))
    if not isinstance(grid, Mapping) or not grid:
        raise ConfigError(
            'grid must give some keys their values, as in {"comm_sms": [4, 8]}, or be the path of '
            "a YAML file that has a sweep: section"
        )
    swept = {}
    for key, values in grid.items():
        name = str(key).removeprefix("runtime.")
        if "." in name or name == "expert_grads":
            raise SettingError(
                (key,), f"cannot be swept on a step. These can: {', '.join(SEARCHED)}"
            )
        if not isinstance(values, list | tuple | range) or f"runtime.{name}" in swept:
            raise SettingError((key,), f"needs one list of values, not {values!r:.60}")
        swept[f"runtime.{name}"] = list(values)
    bench |= {key: value for key, value in timing.items() if value is not None}
    config = Config.parse({"runtime": runtime.config.model_dump(), "bench": bench, "sweep": swept})
    plain: dict[str, list[Any]] = {key: [] for key in swept}
    for point, settings in config_file.sweep_points(config):
        runtime.config.changed(settings.runtime.model_dump())
        for key, value in settings.values_of(point).items():
            plain[key] += [value] * (value not in plain[key])
    return config.model_copy(update={"sweep": plain})


def sweep(
    step: Step, runtime: Runtime, grid: Grid, out: Out, timing: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """See `overlap.sweep`. `timing` has the `bench:` keys that the caller may have given."""
    config = _agreed(step, runtime, out, lambda: _sweep_config(runtime, grid, timing))
    with _job("sweep", step, runtime, config, out) as job:
        results = session.sweep(config, job)
    return runtime.engine.group.gather([result.row() for result in results], "share the rows")[0]
