"""A forward and backward step of the layer: compute, serial, overlapped and pytorch."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from overlap.a2a.host import HOST_BYTES_IN_FLIGHT
from overlap.config import BenchConfig, Config
from overlap.cuda import Stream
from overlap.experiments import timeline
from overlap.experiments.bench import baseline
from overlap.experiments.bench.parts import Compute
from overlap.experiments.bench.table import Row, Table, Timing, hidden_share
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime

#: With no budget to hold NCCL back.
SERIAL = {"schedule": "serial", "partition": "off"}


def serial_paces(runtime: Runtime) -> list[int | None]:
    """With no GEMM to disturb, the link may be faster with more in flight. Serial gets the best."""
    if not runtime.transport.staged or runtime.device.type != "cuda":
        return [None]
    return [HOST_BYTES_IN_FLIGHT * 2 // 3, HOST_BYTES_IN_FLIGHT, 2 * HOST_BYTES_IN_FLIGHT, 0]


def _serial_runtimes(runtime: Runtime, stack: ExitStack) -> dict[str, Runtime]:
    """One for each pace. Their names start with `serial`."""
    paced = [
        runtime.config.keywords(**SERIAL, bytes_in_flight=pace) for pace in serial_paces(runtime)
    ]
    return {f"serial {n}": stack.enter_context(Runtime(**one)) for n, one in enumerate(paced)}


def fastest_serial(workload: Workload, config: BenchConfig, stack: ExitStack) -> Runtime:
    """The serial runtime at the pace that gives the layer its fastest step."""
    runtimes = _serial_runtimes(workload.runtime, stack)
    best = next(iter(runtimes))
    if len(runtimes) > 1:
        steps = {name: partial(workload.step, workload.ours(one)) for name, one in runtimes.items()}
        times = interleave(steps, config, workload.runtime)
        best = min(times, key=lambda name: times[name].median)
    for name in sorted(runtimes.keys() - {best}):
        runtimes[name].close()
    return runtimes[best]


def fastest_of_each_kind(measured: dict[str, Timing]) -> dict[str, Timing]:
    """A variant's kind is the first word of its name."""
    times: dict[str, Timing] = {}
    for name, timing in measured.items():
        kind = name.split()[0]
        times[kind] = min(times.get(kind, timing), timing, key=lambda time: time.median)
    return times


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The four variants, and how much of the traffic is hidden."""
    workload, notes = Workload(config, runtime), []
    with ExitStack() as stack:
        serials = _serial_runtimes(runtime, stack)
        layers = {name: workload.ours(one) for name, one in serials.items()}
        layers["overlapped"] = workload.ours(runtime)
        if not baseline.can_run(workload.local_weights()):
            notes.append("pytorch is left out: grouped_mm cannot take these sizes.")
        else:
            layers["pytorch"] = baseline.ExpertParallel(runtime)
        workload.check(layers)

        compute = Compute(workload)
        variants: dict[str, Variant] = {"compute": partial(compute, Stream.current(runtime.device))}
        variants.update({name: partial(workload.step, layer) for name, layer in layers.items()})
        times = fastest_of_each_kind(interleave(variants, config.bench, runtime))
        traced = timeline.of(variants["overlapped"], runtime)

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
