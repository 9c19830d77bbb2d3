"""FP8 beside bf16: a product, the experts, a dispatch and the step."""

from collections.abc import Iterator
from functools import partial

import torch

from overlap import experts, fp8
from overlap.config import NO_MIRROR, Config
from overlap.cuda import Plan, Stream
from overlap.errors import OverlapError
from overlap.experiments import reference
from overlap.experiments.bench.parts import Transfers
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload
from overlap.experts.fused.kernels import Sorted
from overlap.experts.hopper import passes_fp8, quantizers
from overlap.runtime import Runtime

#: Groups, rows of each, N and K: a shape for which DeepGEMM publishes its rate.
_PRODUCT = (8, 4096, 4096, 7168)


def _table(name: str, variants: dict[str, Variant], config: Config, runtime: Runtime) -> Table:
    times = interleave(variants, config.bench, runtime)
    summary = {"speed-up": times["bf16"].median / times["fp8"].median}
    return Table(f"fp8 {name}", f"FP8, {name}", [Row(*pair) for pair in times.items()], summary)


def _product(config: Config, runtime: Runtime) -> Table:
    (groups, rows, n, k), device = _PRODUCT, runtime.device
    x = torch.randn(groups * rows, k, device=device, dtype=torch.bfloat16)
    matrices = torch.randn(groups, n, k, device=device, dtype=torch.bfloat16)
    packed, out = fp8.empty_packed(x, len(x), k), x.new_empty((len(x), n))
    weights = quantizers.Fp8Weights.of(quantizers.quantize_weights(matrices, matrices)).gate_up
    offsets = torch.arange(0, len(x) + 1, rows, device=device, dtype=torch.int32)
    # With the counter from which the product draws its tiles.
    picks = Sorted(*[torch.cat([offsets, offsets.new_zeros(1)])] * 4)
    shape = experts.Shape(x.dtype, groups, k, n, 1, 0, 1, 1, False, len(x))
    plan, stream = Plan(device), Stream.of_caller(device)
    a = passes_fp8.packed_in_order(packed, len(x), k)
    passes_fp8.times(plan, stream, shape, picks, 0, a, weights, n, k, out=out, count=len(x))

    experts.convert(x, packed)
    plan.run(None)
    exact = fp8.expand(fp8.quantize(matrices[-1], fp8.TILE), torch.float32, fp8.TILE)
    if reference.worst_row(out[-rows:], fp8.rounded(x[-rows:]).float() @ exact.T) > 0.01:
        raise OverlapError("the FP8 product is wrong")
    cublas = partial(torch.bmm, x.view(groups, rows, k), matrices.mT)
    table = _table("one product", {"bf16": cublas, "fp8": partial(plan.run, None)}, config, runtime)
    for row in table.rows:
        row.figures["TFLOP/s"] = row.ms.per_second(2 * len(x) * n * k / 1e12)
    table.notes.append(f"{groups} groups of {rows} rows, N {n}, K {k}. bf16 is cuBLAS.")
    return table


def _layers(name: str, config: Config, runtime: Runtime) -> Iterator[Table]:
    workloads = {
        kind: Workload(config.updated({"model.expert_dtype": kind}), runtime)
        for kind in ("bf16", "fp8")
    }
    variants: dict[str, Variant] = {}
    for kind, workload in workloads.items():
        workload.check({kind: workload.ours(runtime)})
        variants[kind] = partial(workload.step, workload.ours(runtime))
    weights, path = workloads["fp8"].local_weights(), workloads["fp8"].experts.path
    if runtime.transport.ranks == 1 and path and path.quantize:
        once = partial(path.quantize, weights.gate_up.detach(), weights.down.detach())
        variants["weights, once an optimizer step"] = once
    table = _table(name, variants, config, runtime)
    table.notes.append(f"FP8 experts: {path}.")
    yield table
    if runtime.transport.ranks > 1:
        with torch.no_grad():
            variants = {
                kind: Transfers(workload, runtime, config.model.num_experts).plan_and_dispatch
                for kind, workload in workloads.items()
            }
            table = _table("dispatch", variants, config, runtime)
        yield table


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Each pair is timed in turns. Rows travel in the experts' precision."""
    settings = runtime.config.keywords(dispatch_dtype="auto")
    if runtime.world_size == 1:
        with Runtime(**settings | NO_MIRROR) as alone:
            if alone.transport.ops.name == "hopper":
                yield _product(config, alone)
            yield from _layers("the experts on one rank", config, alone)
    if runtime.transport.ranks > 1:
        with Runtime(**settings) as linked:
            yield from _layers("the step", config, linked)
