"""`overlap.tune`, `overlap.sweep` and `overlap.trace`. Their machinery loads on first use."""

import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from overlap.errors import InputError, require_types
from overlap.runtime import Runtime
from overlap.runtime.guard import devices_in_use

if TYPE_CHECKING:
    from overlap.experiments.trace.recorder import Recording


@contextmanager
def _keeping_random_state(runtime: Runtime) -> Iterator[None]:
    """Also around the first import of the machinery, in which `rich` draws a number."""
    require_types(runtime=(runtime, Runtime))
    device, ours, numpys = runtime.device, random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device.index] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(ours)
        np.random.set_state(numpys)


def tune(
    step: Callable[[], object],
    runtime: Runtime,
    *,
    out: str | os.PathLike[str] | None = None,
    seconds: float = 120,
) -> dict[str, Any]:
    """Search the settings under which `step` is fastest, apply them, and return them.

    Every rank calls it. It calls `step` many times, so leave the optimizer and the data loader out
    of it. Gradients, the routers' loads, buffers' values and the random state are put back.
    Settings that fail, or run out of memory on any rank, are noted and passed over.

    Args:
        step: Takes no argument, and runs forward and backward through layers of `runtime`.
        out: The folder for `tuned.yaml`; by default a new one in `runs/`.
        seconds: The time that the search may take.
    """
    with _keeping_random_state(runtime):
        from overlap.experiments.sweep import live

        return live.tune(step, runtime, out, seconds)


def sweep(
    step: Callable[[], object],
    runtime: Runtime,
    grid: Mapping[str, Any] | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    rounds: int | None = None,
    seconds: float | None = None,
) -> list[dict[str, Any]]:
    """Time `step` under every combination of some settings, and write the report.

    Every rank calls it. It calls `step` many times, as `tune` does, and leaves the runtime's
    settings as they were. It returns the rows of `results.csv`; a failed point's has an `error`.

    Args:
        grid: Keys of `Runtime.configure` with their values, such as `{"comm_sms": [4, 8, 20]}`, or
            the path of a YAML file with a `sweep:` section.
        out: The folder for the report; by default a new one in `runs/`.
        rounds, seconds: How often each point is timed, and for how long each time. By default
            they are the file's `bench:` keys, or else 7 and 0.15.
    """
    with _keeping_random_state(runtime):
        from overlap.experiments.sweep import live

        return live.sweep(step, runtime, grid, out, {"rounds": rounds, "seconds": seconds})


@contextmanager
def trace(path: str | os.PathLike[str], runtime: Runtime | None = None) -> Iterator["Recording"]:
    """Record what runs in this context, write a timeline for Perfetto, and print a summary.

    Every rank enters it, and rank 0 writes and prints for all. Afterwards each has the figures in
    the `summary` of what the context gave. Trace a step that follows others: a first one compiles.

    Args:
        runtime: Needed only if this process has runtimes on several devices.
    """
    from overlap.experiments.trace.recorder import Recording

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name the trace's file, but is a {type(path).__name__}")
    if runtime is not None:
        require_types(runtime=(runtime, Runtime))
    devices = devices_in_use() if runtime is None else {runtime.device}
    if len(devices) != 1:
        raise InputError(
            "there are runtimes on several devices: pass the one to trace"
            if devices
            else "trace needs an open overlap.Runtime"
        )
    recording = Recording()
    with recording.recording(devices.pop()):
        yield recording
    recording.publish(Path(path))
