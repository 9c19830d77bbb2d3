"""A step of whole transformer blocks over several micro-batches, under each schedule."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from overlap.config import Config
from overlap.cuda import Stream
from overlap.errors import ConfigError, OverlapError
from overlap.experiments import reference
from overlap.experiments.bench.parts import Compute
from overlap.experiments.bench.step import fastest_of_each_kind, serial_runtimes
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload, parts
from overlap.experiments.model import Attention
from overlap.integrations import forward_backward
from overlap.moe.sharding import local
from overlap.runtime import Runtime

#: For the worst row of a gradient. Attention's backward does not give the same bits twice.
_TOLERANCE = 0.1


class _Blocks(nn.Module):
    """Attention and experts in turn. The picks are the workload's, so that its skew holds."""

    def __init__(self, dense: nn.ModuleList, experts: nn.Module | None, workload: Workload) -> None:
        super().__init__()
        self.dense, self.experts, self._workload = dense, experts, workload

    def forward(self, x: Tensor) -> Tensor:
        picks = self._workload.ids, self._workload.weights.detach().requires_grad_()
        for attention in self.dense:
            x = attention(x)
            y = torch.rms_norm(x, x.shape[-1:])
            if self.experts is not None:
                y = self.experts(y.flatten(0, 1), *picks).view_as(x)
            x = x + y
        return x


def _step(model: _Blocks, batches: list[Tensor], grad: Tensor) -> None:
    model.zero_grad()
    forward_backward(model, lambda x: (model(x.detach().requires_grad_()) * grad).sum(), batches)


def _without_transfers(dense_step: Variant, compute: Compute, calls: int, on: Stream) -> None:
    dense_step()
    totals = compute(on)
    for _ in range(calls - 1):
        for total, grad in zip(totals, compute(on), strict=True):
            if total is not None and grad is not None:
                total.add_(grad)


def _check(steps: dict[str, Variant], models: dict[str, _Blocks], runtime: Runtime) -> None:
    """Every schedule must give the first one's gradients."""
    expected = None
    for name, step in steps.items():
        step()
        grads = [local(p.grad) for p in models[name].parameters() if p.grad is not None]
        grads = [part for grad in grads for part in parts(grad if grad.dim() > 1 else grad[None])]
        expected = expected or grads
        error = max(map(reference.worst_row, grads, expected))
        if not max(runtime.group.gather(error, "compare results")) < _TOLERANCE:
            raise OverlapError(f"{name} is wrong: a row of a gradient is off by {error:.3g}")


def _activation_bytes(step: Callable[[], object], model: nn.Module, device: torch.device) -> int:
    """The most that a step holds beyond the weights and their gradients."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """`train.microbatches` of `bench.tokens` each, through `model.layers` blocks."""
    length, count, device = config.train.seq_len, config.train.microbatches, runtime.device
    if config.bench.tokens % length:
        raise ConfigError(f"bench.tokens: must be a multiple of train.seq_len, {length}")
    workload, shape = Workload(config, runtime), (-1, length, config.model.hidden_size)
    with device:
        dense = nn.ModuleList(Attention(config.model) for _ in range(config.model.layers))
    dense.to(workload.dtype)
    batches = [workload.x.roll(number, 1).view(shape) for number in range(count)]

    def steps_of(models: dict[str, _Blocks]) -> dict[str, Variant]:
        grad = workload.grad.view(shape)
        return {name: partial(_step, model, batches, grad) for name, model in models.items()}

    changes: dict[str, dict[str, Any]] = {
        "chunked": {"schedule": "chunked"},
        "paired": {"schedule": "paired", "confine_dense": False},
    }
    if device.type == "cuda":
        changes["confined"] = {"schedule": "paired", "confine_dense": True}
    with ExitStack() as stack:
        runtimes = serial_runtimes(runtime, stack)
        for name, change in changes.items():
            runtimes[name] = stack.enter_context(Runtime(**runtime.config.model_dump() | change))
        workload.check({"paired": workload.ours(runtimes["paired"])})
        models = {n: _Blocks(dense, workload.experts_on(r), workload) for n, r in runtimes.items()}
        steps = steps_of(models)
        _check(steps, models, runtime)

        dense_step = steps_of({"": _Blocks(dense, None, workload)})[""]
        rest = Compute(workload), count * len(dense), Stream.current(device)
        variants: dict[str, Variant] = {"compute": partial(_without_transfers, dense_step, *rest)}
        variants |= steps
        times = fastest_of_each_kind(interleave(variants, config.bench, runtime))
        tokens = count * config.bench.tokens
        rows = [Row(name, ms, {"tokens/s": ms.per_second(tokens)}) for name, ms in times.items()]
        for row in rows if device.type == "cuda" else ():
            if row.name in steps:
                held = _activation_bytes(steps[row.name], models[row.name], device)
                row.figures["activation MiB"] = held / 2**20

    compute, serial, chunked = (times[name].median for name in ("compute", "serial", "chunked"))
    asked = times["confined" if runtime.config.confine_dense and "confined" in times else "paired"]
    summary = {"speed-up over serial": serial / asked.median}
    summary["speed-up over chunked"] = chunked / asked.median
    if runtime.transport.ranks > 1 and serial > compute:
        summary["hidden"] = (serial - asked.median) / (serial - compute)
    notes = ["chunked holds one micro-batch at a time. confined is paired with confine_dense."]
    yield Table("blocks", f"{len(dense)} blocks, {count} micro-batches", rows, summary, notes)
