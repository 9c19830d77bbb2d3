"""The self-test's steps, in order. Each has a runtime of its own, so it fails by itself."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from overlap.config import MAX_EXPERTS, Config
from overlap.errors import ConfigError, DeviceError, OverlapError
from overlap.experiments import bench
from overlap.experiments.doctor import Finding, Level
from overlap.experiments.doctor.finding import name_ranks
from overlap.experiments.selftest.soak import Soak
from overlap.runtime import Runtime

Line = Finding | bench.Table
Settings = dict[str, Any]

#: All ranks are one expert group, and rows arrive as they were sent.
_PLAIN: Settings = {
    "ep_size": None,
    "pp_size": None,
    "capacity_factor": None,
    "dispatch_dtype": "auto",
    "expert_grads": "sum",
}
#: What a way starts from. With `auto`, small calls would have one chunk and no lanes.
_BASE: Settings = {"mover": "auto", "network": "nccl", "spare_experts": 0, "chunks": 3}
_WAYS: list[Settings] = [
    *(
        {"transport": transport, "mover": mover}
        for transport in ("peer", "host")
        for mover in ("sms", "copy_engines")
    ),
    {"transport": "collective"},
    {"transport": "peer", "spare_experts": 2},
    {"transport": "auto", "network": "kernels"},
]
#: Tokens, hidden, intermediate and each rank's experts, as in `configs/links/`.
_SHAPES = {
    "cuda": {"qwen3": (8192, 2048, 768, 16), "dsv3": (4096, 7168, 2048, 8)},
    "cpu": {"a small layer": (64, 32, 16, 4)},
}
_TOP_K = 8


def _tables(
    config: Config, runtime: Runtime, table: str, shape: tuple[int, ...]
) -> Iterator[bench.Table]:
    tokens, hidden, intermediate, experts = shape
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "top_k": _TOP_K}
    sizes["num_experts"] = min(experts, MAX_EXPERTS // runtime.ep_size) * runtime.ep_size
    timing = {"rounds": config.bench.rounds, "seconds": config.bench.seconds}
    sections = {"model": sizes, "bench": {"tokens": tokens, "tables": [table], **timing}}
    return bench.run(Config.parse({**sections, "runtime": runtime.config.model_dump()}), runtime)


def _soaked(config: Config, rounds: int, topic: str, runtime: Runtime) -> Iterator[Line]:
    if runtime.config.puts_by_kernels and not runtime.engine.topology.spans_nodes:
        return
    start = time.monotonic()
    wrong = runtime.engine.group.gather(Soak(runtime).wrong_rows(rounds), "compare results")
    if ranks := [rank for rank, rows in enumerate(wrong) if rows]:
        text = f"{sum(wrong)} wrong rows on {name_ranks(ranks)}, with {runtime}"
        yield Finding(topic, text, Level.PROBLEM, "Do not train with these settings")
        return
    yield Finding(topic, f"{rounds} rounds exact in {time.monotonic() - start:.0f} s: {runtime}")
    if not runtime.config.spare_experts:  # which change no rate
        *_, shape = _SHAPES[runtime.device.type].values()
        yield from _tables(config, runtime, "transfers", shape)


def _timed(config: Config, shape: tuple[int, ...], topic: str, runtime: Runtime) -> Iterator[Line]:
    tables = list(_tables(config, runtime, "step", shape))  # the first call settles the budget
    yield Finding(topic, f"matches the reference: {runtime}")
    yield from tables


def _on_a_runtime(
    topic: str, settings: Settings, work: Callable[[str, Runtime], Iterator[Line]]
) -> Iterator[Line]:
    """Settings that the cluster refuses are worth a note. Any later error is a problem."""
    runtime = None
    try:
        with Runtime(**settings) as runtime:
            yield from work(topic, runtime)
    except (OverlapError, RuntimeError) as error:
        if runtime is None and isinstance(error, ConfigError | DeviceError):
            yield Finding(topic, f"cannot run here: {error}", Level.NOTE)
        else:
            yield Finding(topic, str(error), Level.PROBLEM)
    gc.collect()
    torch.cuda.empty_cache()


def run(config: Config, device: torch.device, rounds: int) -> Iterator[Line]:
    """A soak for each way that rows can take, and then the step's tables. Every rank calls it."""
    plain = config.runtime.keywords(**_PLAIN)
    if device.type != "cuda":
        yield Finding("timings", "these are CPU ranks, where nothing runs at once", Level.NOTE)
    for way in _WAYS:
        topic = "soak, " + " ".join(f"{key}={value}" for key, value in way.items())
        yield from _on_a_runtime(topic, plain | _BASE | way, partial(_soaked, config, rounds))
    for name, shape in _SHAPES[device.type].items():
        yield from _on_a_runtime(f"step, {name}", plain, partial(_timed, config, shape))
