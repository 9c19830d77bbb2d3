"""A step of whole transformer blocks over several micro-batches, under each schedule."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from overlap.config import Config
from overlap.cuda import Stream
from overlap.errors import ConfigError
from overlap.experiments import timeline
from overlap.experiments.bench.parts import Compute
from overlap.experiments.bench.step import fastest_of_each_kind, fastest_serial
from overlap.experiments.bench.table import Row, Table, hidden_share
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload, require_close
from overlap.experiments.model import Attention
from overlap.integrations import forward_backward
from overlap.runtime import Runtime
from overlap.runtime.sharding import local

#: For the worst row of a gradient. Attention's backward does not give the same bits twice.
_TOLERANCE = 0.1


class _Model(nn.Module):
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


class Blocks:
    """`train.microbatches` of `bench.tokens` each, through `model.layers` blocks."""

    def __init__(self, config: Config, workload: Workload, compute: Compute) -> None:
        length, count = config.train.seq_len, config.train.microbatches
        if config.bench.tokens % length:
            raise ConfigError(f"bench.tokens: must be a multiple of train.seq_len, {length}")
        self._workload, self._device = workload, workload.runtime.device
        with self._device:
            self._dense = nn.ModuleList(Attention(config.model) for _ in range(config.model.layers))
        self._dense.to(workload.dtype)
        self._grad = workload.grad.view(-1, length, config.model.hidden_size)
        self._batches = [workload.x.roll(n, 1).view_as(self._grad) for n in range(count)]
        self._compute = compute

    def _step(self, model: _Model) -> list[Tensor]:
        def loss(x: Tensor) -> Tensor:
            return (model(x.detach().requires_grad_()) * self._grad).sum()

        model.zero_grad()
        forward_backward(model, loss, self._batches)
        return [local(p.grad) for p in model.parameters() if p.grad is not None]

    def step_on(self, runtime: Runtime) -> Callable[[], list[Tensor]]:
        """The step gives the gradients."""
        experts = self._workload.experts_on(runtime)
        return partial(self._step, _Model(self._dense, experts, self._workload))

    def without_transfers(self) -> None:
        """The same maths, on all SMs."""
        self._step(_Model(self._dense, None, self._workload))
        stream = Stream.current(self._device)
        totals = self._compute(stream)
        for _ in range(len(self._batches) * len(self._dense) - 1):
            self._compute(stream, totals[:2])

    def check(self, runtimes: dict[str, Runtime]) -> None:
        """Raise unless all give the first one's gradients."""
        expected = None
        for name, runtime in runtimes.items():
            grads = self.step_on(runtime)()
            expected = expected or grads
            require_same_gradients(runtime, grads, expected, name)


def require_same_gradients(
    runtime: Runtime, grads: list[Tensor], expected: list[Tensor], name: str
) -> None:
    """Raise, on every rank, if a step's differ from the expected ones."""
    pairs = zip(map(torch.atleast_2d, grads), map(torch.atleast_2d, expected), strict=True)
    require_close(runtime, pairs, _TOLERANCE, f"{name} is wrong: a row of a gradient")


def _activation_bytes(step: Variant, device: torch.device) -> int:
    """The most that a step holds beyond the weights and their gradients."""
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Each schedule, and how much of the traffic the paired one hides."""
    workload, on_gpu = Workload(config, runtime), runtime.device.type == "cuda"
    blocks, count = Blocks(config, workload, Compute(workload)), config.train.microbatches
    changes: dict[str, dict[str, Any]] = {
        "chunked": {"schedule": "chunked"},
        "paired": {"schedule": "paired", "confine_dense": False},
    }
    if on_gpu and runtime.config.chunks != "auto":  # pairs do best with fewer chunks
        changes["chunked auto"] = {"schedule": "chunked", "chunks": "auto"}
    if on_gpu and runtime.partition.mode != "off":
        changes["confined"] = {"schedule": "paired", "confine_dense": True}
    asked = "confined" if runtime.engine.confines_dense else "paired"
    with ExitStack() as stack:
        runtimes = {"serial": fastest_serial(workload, config.bench, stack)}
        for name, change in changes.items():
            runtimes[name] = stack.enter_context(Runtime(**runtime.config.keywords(**change)))
        workload.check({"paired": workload.ours(runtimes["paired"])})
        blocks.check(runtimes)
        steps: dict[str, Variant] = {"compute": blocks.without_transfers}
        steps |= {name: blocks.step_on(one) for name, one in runtimes.items()}
        times = fastest_of_each_kind(interleave(steps, config.bench, runtime))
        tokens = count * config.bench.tokens
        rows = [Row(name, ms, {"tokens/s": ms.per_second(tokens)}) for name, ms in times.items()]
        for row in rows:
            if on_gpu and row.name in changes:
                held = _activation_bytes(steps[row.name], runtime.device)
                row.figures["activation MiB"] = held / 2**20
        traced = timeline.of(steps[asked], runtimes[asked])

    compute, serial, chunked, ours = (
        times[name].median for name in ("compute", "serial", "chunked", asked)
    )
    summary = {"speed-up over serial": serial / ours, "speed-up over chunked": chunked / ours}
    if runtime.transport.ranks > 1 and serial > compute:
        summary["hidden"] = hidden_share(times, asked)
    notes = [
        "chunked holds one micro-batch at a time. confined is paired with confine_dense.",
        f"The speed-ups are those of {asked}, which these settings choose.",
    ]
    title = f"{config.model.layers} blocks, {count} micro-batches"
    yield Table("blocks", title, rows, summary, notes, traced)
