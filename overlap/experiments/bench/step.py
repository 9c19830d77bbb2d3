"""A forward and backward step of the layer: compute, serial, overlapped and the baselines."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from overlap.config import BenchConfig, Config
from overlap.cuda import Stream
from overlap.experiments import timeline
from overlap.experiments.bench import baseline, careful
from overlap.experiments.bench.parts import Compute
from overlap.experiments.bench.table import Row, Table, Timing, hidden_share
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime

#: With no budget to hold NCCL back.
SERIAL = {"schedule": "serial", "partition": "off", "mover": "auto", "bytes_in_flight": None}


def serial_movers(runtime: Runtime) -> list[dict[str, Any]]:
    """Serial gets the best. With no GEMM to disturb, a slow link may gain by more in flight."""
    link = runtime.transport.link
    if link is None or link.rates is None or not (usual := link.rates.bytes_in_flight):
        return [{}]
    paces = (usual * 2 // 3, usual, 2 * usual, 0)
    ruled_out = runtime.config.capacity_factor or not runtime.transport.has_movers
    engines = [{"mover": "copy_engines"}] * (not ruled_out)
    return [*({"mover": "sms", "bytes_in_flight": pace} for pace in paces), *engines]


def fastest_serial(workload: Workload, config: BenchConfig, stack: ExitStack) -> Runtime:
    """A serial runtime, with the mover and the pace that give the layer its fastest step."""
    serial = stack.enter_context(Runtime(**workload.runtime.config.keywords(**SERIAL)))
    movers = {str(one): one for one in serial_movers(serial)}
    if len(movers) > 1:
        steps = dict.fromkeys(movers, partial(workload.step, workload.ours(serial)))
        brief = config.model_copy(update={"rounds": 2})
        times = interleave(steps, brief, serial, lambda name: serial.configure(**movers[name]))
        serial.configure(**movers[min(times, key=lambda name: times[name].median)])
    return serial


def rivals(
    workload: Workload, config: BenchConfig, stack: ExitStack
) -> tuple[dict[str, Variant], list[str]]:
    """The checked steps `serial`, `overlapped` and `pytorch`, and notes on how they run."""
    runtime, serial = workload.runtime, fastest_serial(workload, config, stack)
    layers = {"serial": workload.ours(serial), "overlapped": workload.ours(runtime)}
    workload.check(layers)
    steps: dict[str, Variant] = {name: partial(workload.step, one) for name, one in layers.items()}
    notes = [f"In serial, {serial.transport.link}."] * bool(serial.transport.link)
    if obstacle := baseline.obstacle(runtime.config, workload.local_weights()):
        return steps, [*notes, f"pytorch is left out: {obstacle}."]
    chunks, steps["pytorch"] = careful.fastest(workload, config)
    return steps, [*notes, f"pytorch is fastest in {chunks} chunk{'s' * (chunks > 1)}."]


def fastest_of_each_kind(measured: dict[str, Timing]) -> dict[str, Timing]:
    """A variant's kind is the first word of its name."""
    times: dict[str, Timing] = {}
    for name, timing in measured.items():
        kind = name.split()[0]
        times[kind] = min(times.get(kind, timing), timing, key=lambda time: time.median)
    return times


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The variants, and how much of the traffic is hidden."""
    workload = Workload(config, runtime)
    with ExitStack() as stack:
        steps, notes = rivals(workload, config.bench, stack)
        if "pytorch" in steps and runtime.transport.ranks > 1:
            usual = baseline.RowPerPick(runtime)
            workload.check({"a row for each pick": usual})
            steps["a row for each pick"] = partial(workload.step, usual)
        compute = Compute(workload)
        maths: Variant = partial(compute, Stream.current(runtime.device))
        times = interleave({"compute": maths, **steps}, config.bench, runtime)
        traced = timeline.of(steps["overlapped"], runtime)

    serial, overlapped = times["serial"].median, times["overlapped"].median
    summary = {"speed-up over serial": serial / overlapped}
    if "pytorch" in times:
        summary["speed-up over pytorch"] = times["pytorch"].median / overlapped
    if runtime.transport.ranks > 1 and serial > times["compute"].median:
        summary["hidden"] = hidden_share(times, "overlapped")
    yield Table(
        "step",
        "Forward and backward",
        [
            Row(name, ms, {"TFLOP/s": ms.per_second(workload.flops / 1e12)})
            for name, ms in times.items()
        ],
        summary,
        [f"Experts: {compute.path}.", *notes],
        traced,
    )
