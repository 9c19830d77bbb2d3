"""Times of variants that take turns, warm and under sustained load, and their memory."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from overlap.config import BenchConfig
from overlap.cuda import Stream
from overlap.errors import OverlapError
from overlap.experiments.bench.table import Timing
from overlap.runtime import Runtime

Variant = Callable[[], object]
#: Gets a variant's name before each of its turns. It is not timed.
Before = Callable[[str], None]


def _nothing(name: str) -> None:
    pass


def _slowest(sampler: Callable[[], float], runtime: Runtime) -> float:
    runtime.engine.group.gather(None, "start a measurement")
    return max(runtime.engine.group.gather(sampler(), "end a measurement"))


def rounds(
    samplers: Mapping[str, Callable[[], float]],
    config: BenchConfig,
    runtime: Runtime,
    before: Before = _nothing,
) -> dict[str, Timing]:
    """Take the slowest rank's milliseconds from each sampler in turn, round after round.

    A GPU's clock follows its power and its heat, so only times from one such run can be compared.
    The first round is a warm-up, and the order reverses so that none always follows the same.
    """
    times: dict[str, list[float]] = {name: [] for name in samplers}
    for number in range(1 + config.rounds):
        for name in list(samplers)[:: -1 if number % 2 else 1]:
            before(name)
            times[name].append(_slowest(samplers[name], runtime))
    runtime.check()
    return {name: Timing.of(kept) for name, (_, *kept) in times.items()}


def interleave(
    variants: Mapping[str, Variant],
    config: BenchConfig,
    runtime: Runtime,
    before: Before = _nothing,
) -> dict[str, Timing]:
    """The wall time of one run of each variant, repeated for `config.seconds` in each round."""

    def wall_time(variant: Variant, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            variant()
        Stream.current(runtime.device).synchronize()
        return (time.perf_counter() - start) / runs * 1e3

    def runs_of(name: str, variant: Variant) -> int:
        if not config.seconds:
            return 1
        before(name)
        wall_time(variant, 1)
        once = _slowest(partial(wall_time, variant, 1), runtime)
        return max(1, round(config.seconds * 1e3 / once))

    samplers = {name: partial(wall_time, one, runs_of(name, one)) for name, one in variants.items()}
    return rounds(samplers, config, runtime, before)


def captured(step: Callable[[], list[Tensor]], runtime: Runtime) -> Variant:
    """The step's replay from a CUDA graph, once that has given the step's own results."""
    graph, expected = torch.cuda.CUDAGraph(), step()
    with torch.cuda.graph(graph):
        results = step()
    graph.replay()
    if not all(runtime.engine.group.gather(all(map(torch.equal, results, expected)), "compare")):
        raise OverlapError("the graph does not give the results of the step that it captured")
    return graph.replay


def peak_bytes(variant: Variant, device: torch.device) -> int:
    """The most that one run adds to what PyTorch has allocated on a GPU."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    variant()
    return torch.cuda.max_memory_allocated(device) - before
