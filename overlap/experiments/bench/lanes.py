"""What the partition, and the traffic in the other lane, cost the experts."""

import math
from collections.abc import Iterator

import torch

from overlap.config import Config
from overlap.cuda import Stream
from overlap.experiments.bench.parts import Compute, Transfers
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, interleave, rounds
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The experts' step on all SMs, on the compute lane, and there while the link is never idle."""
    if runtime.device.type != "cuda":
        return
    workload, partition = Workload(config, runtime), runtime.partition
    workload.check({"overlap": workload.ours(runtime)})
    compute, lane = Compute(workload), partition.lanes.compute
    whole = Stream.current(runtime.device)
    variants: dict[str, Variant] = {"compute": lambda: compute(whole)}
    if runtime.transport.ranks > 1:
        transfers = Transfers(workload, runtime, config.model.num_experts)
        variants["traffic"] = transfers.there_and_back
    first = interleave(variants, config.bench.model_copy(update={"rounds": 1}), runtime)
    runs = max(1, round(config.bench.seconds * 1e3 / first["compute"].median))

    def timed(stream: Stream, passes: int = 0) -> float:
        """The milliseconds of a step, with `passes` of traffic queued beside each."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for run in range(1 + runs):  # the first one gives the traffic time to start
            for _ in range(passes):
                variants["traffic"]()
            compute(stream)
            if run == 0:
                start.record(stream.queue)
        end.record(stream.queue)
        runtime.check()
        whole.synchronize()
        return start.elapsed_time(end) / runs

    samplers = {
        f"{whole.sms} SMs": lambda: timed(partition.whole.compute),
        f"compute lane, {lane.sms} SMs": lambda: timed(lane),
    }
    if "traffic" in first:
        passes = math.ceil(1.2 * first["compute"].median / first["traffic"].median)
        samplers["the same, beside traffic"] = lambda: timed(lane, passes)
    times = rounds(samplers, config.bench, runtime)

    alone, narrowed, *busy = (timing.median for timing in times.values())
    summary = {"lost to the partition": 1 - alone / narrowed}
    if busy:
        summary["lost to traffic"] = 1 - narrowed / busy[0]
    rows = [
        Row(name, ms, {"TFLOP/s": ms.per_second(workload.flops / 1e12)})
        for name, ms in times.items()
    ]
    yield Table("lanes", "The experts alone", rows, summary, [f"Experts: {compute.path}."])
