"""How a step's time and memory grow with ten times the tokens."""

from collections.abc import Iterator
from copy import copy
from functools import partial

from overlap.config import Config
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import interleave, peak_bytes
from overlap.experiments.bench.workload import Workload, require_close
from overlap.runtime import Runtime

_TIMES = 10
#: Both results are rounded, and the weight gradients are summed in another order.
_TOLERANCE = 0.05


def _check(usual: Workload, large: Workload) -> None:
    """The reference would not fit. But the same tokens again give the same rows again."""
    layer, runtime = usual.ours(usual.runtime), usual.runtime
    usual.check({"overlap": layer})
    want, got = usual.step(layer), large.step(layer)
    pairs = [
        (part, one) for all_, one in zip(got[:3], want, strict=False) for part in all_.chunk(_TIMES)
    ]
    pairs += [(summed / _TIMES, one) for summed, one in zip(got[3:], want[3:], strict=True)]
    require_close(runtime, pairs, _TOLERANCE, f"with {_TIMES} times the tokens, a row")


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The larger step takes the same tokens ten times over."""
    usual = Workload(config, runtime)
    large, layer = copy(usual), usual.ours(runtime)
    large.x, large.ids, large.weights, large.grad = (
        part.repeat(_TIMES, 1) for part in (usual.x, usual.ids, usual.weights, usual.grad)
    )
    _check(usual, large)
    steps = {f"{len(one.x)} tokens": partial(one.step, layer) for one in (usual, large)}
    rows = [
        Row(name, ms, {"peak MiB": peak_bytes(steps[name], runtime.device) / 2**20})
        for name, ms in interleave(steps, config.bench, runtime).items()
    ]
    summary = {
        "time grows by": rows[1].ms.median / rows[0].ms.median,
        "memory grows by": rows[1].figures["peak MiB"] / rows[0].figures["peak MiB"],
    }
    yield Table("scaling", "Forward and backward", rows, summary)
