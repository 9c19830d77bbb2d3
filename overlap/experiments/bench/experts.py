"""The experts on one GPU: ours, compiled `grouped_mm`, and the ceiling."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from overlap.config import NO_MIRROR, Config
from overlap.errors import ConfigError
from overlap.experiments.bench import baseline
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Layer, Workload
from overlap.runtime import Runtime

_KEYS = (
    "bench.tokens",
    "model.hidden_size",
    "model.intermediate_size",
    "model.num_experts",
    "model.top_k",
)
SHAPES = {
    "dsv3": (8192, 7168, 2048, 32, 8),
    "qwen3": (16384, 2048, 768, 128, 8),
    "mixtral": (8192, 4096, 14336, 8, 2),
    "fine": (24576, 1536, 256, 128, 8),
}


def _ceiling(workload: Workload) -> Variant:
    """The six products as perfectly balanced `bmm` calls, with nothing between them."""
    weights = workload.local_weights()
    gate_up, down = weights.gate_up.detach(), weights.down.detach()
    experts, hidden, intermediate = down.shape
    rows = max(1, workload.ids.numel() // experts)
    x, grad, activation, gate_grad = (
        torch.randn(experts, rows, width, device=down.device, dtype=down.dtype)
        for width in (hidden, hidden, intermediate, 2 * intermediate)
    )

    def run() -> None:
        for left, right in (
            (x, gate_up.mT),
            (activation, down.mT),
            (grad, down),
            (gate_grad, gate_up),
            (gate_grad.mT, x),
            (grad.mT, activation),
        ):
            torch.bmm(left, right)

    return run


def _kept_bytes(workload: Workload, layer: Layer) -> int:
    """What a forward pass leaves allocated for backward, without its inputs and its output."""
    x, weights = (part.detach().requires_grad_() for part in (workload.x, workload.weights))
    arguments = (x, workload.ids, weights, workload.local_weights())
    before = torch.cuda.memory_allocated(x.device)
    y: Tensor = layer(*arguments)
    return torch.cuda.memory_allocated(x.device) - before - y.nbytes


def _measure_shape(name: str, config: Config, runtime: Runtime) -> Table:
    workload = Workload(config, runtime)
    layers = {"ours": workload.ours(runtime)}
    if baseline.can_run(workload.local_weights()):
        layers["grouped_mm"] = baseline.local_experts
    workload.check(layers)
    variants: dict[str, Variant] = {n: partial(workload.step, layer) for n, layer in layers.items()}
    times = interleave({**variants, "ceiling": _ceiling(workload)}, config.bench, runtime)

    rows = []
    for variant, ms in times.items():
        figures = {
            "TFLOP/s": ms.per_second(workload.flops / 1e12),
            "of ceiling": times["ceiling"].median / ms.median,
        }
        if variant in layers and runtime.device.type == "cuda":
            figures["MiB kept"] = _kept_bytes(workload, layers[variant]) / 2**20
        rows.append(Row(variant, ms, figures))
    loads = workload.ids.flatten().bincount(minlength=config.model.num_experts)
    notes = [
        f"Experts: {workload.experts.path}.",
        f"Rows an expert: {int(loads.min())} to {int(loads.max())}.",
    ]
    return Table(f"experts {name}", f"Experts, {name}", rows, notes=notes)


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Forward and backward on all SMs, through the layer: planning, sorting and summing count."""
    if runtime.world_size > 1:
        raise ConfigError("bench.tables: the experts table is for one process")
    with Runtime(**config.runtime.keywords(**NO_MIRROR)) as alone:
        for name in config.bench.shapes:
            changes = dict(zip(_KEYS, SHAPES[name], strict=True)) if name in SHAPES else {}
            yield _measure_shape(name, config.updated(changes), alone)
