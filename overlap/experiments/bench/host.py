"""What a step costs the host: a tiny layer, over the least that any Python layer could cost."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from overlap.config import Config
from overlap.errors import ConfigError
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime

_TINY = {
    "bench.tokens": 64,
    "model.hidden_size": 256,
    "model.intermediate_size": 128,
    "model.num_experts": 32,
    "model.top_k": 4,
}
_MIRRORED_RANKS = 8


class _Bare(torch.autograd.Function):
    """Allocates four tensors and launches one kernel in each pass."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        made = [torch.empty_like(tensor) for tensor in tensors]
        ctx.save_for_backward(*made[1:])
        return made[0].zero_()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        made = [torch.empty_like(tensor) for tensor in (grad, *ctx.saved_tensors)]
        return made[0].zero_(), *made[1:]


def _step(forward: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor) -> Variant:
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def _steps(config: Config, runtime: Runtime) -> dict[str, Variant]:
    workload = Workload(config, runtime)
    workload.check({"overlap": workload.ours(runtime)})
    moe, ids, grad = workload.moe, workload.ids, workload.grad
    x, weights = workload.x.requires_grad_(), workload.weights.requires_grad_()
    leaves = (x, weights, *moe.experts.parameters())
    return {
        "bare": _step(lambda: _Bare.apply(*leaves), leaves, grad),
        "experts": _step(lambda: moe.experts(x, ids, weights), leaves, grad),
        "layer": _step(lambda: moe(x), (x, *moe.parameters()), grad),
    }


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """On one rank and as one of eight, with the router and without."""
    if runtime.world_size > 1:
        raise ConfigError("bench.tables: the host table is for one process")
    settings: dict[str, dict[str, Any]] = {"one rank": {"mirror": None, "transport": "auto"}}
    for link in ("peer", "host"):
        for chunks in ("auto", 1, 4):
            mirrored = {"mirror": _MIRRORED_RANKS, "transport": link, "chunks": chunks}
            settings[f"{link}, chunks {chunks}"] = mirrored
    variants: dict[str, Variant] = {}
    with ExitStack() as stack:
        for name, changes in settings.items():
            one = stack.enter_context(Runtime(**runtime.config.keywords(link_gb_s=None, **changes)))
            steps = _steps(config.updated(_TINY), one)
            variants.setdefault("bare", steps["bare"])
            variants |= {name: steps["experts"], f"{name}, with the router": steps["layer"]}
        times = interleave(variants, config.bench, runtime)
    rows = [
        Row(name, ms, {"over bare": ms.median / times["bare"].median}) for name, ms in times.items()
    ]
    notes = [f"peer and host are one of {_MIRRORED_RANKS} mirrored ranks."]
    yield Table("host", "A step of 64 tokens", rows, notes=notes)
