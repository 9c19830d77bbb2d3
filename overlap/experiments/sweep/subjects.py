"""What the commands time: our layer, blocks of it, or a model by its name."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from overlap.config import BenchConfig, Config
from overlap.cuda import Stream
from overlap.distributed import Group
from overlap.experiments.bench import baseline, careful
from overlap.experiments.bench.all_to_all import CannotRun
from overlap.experiments.bench.blocks import Blocks, require_same_gradients
from overlap.experiments.bench.harness import Harness
from overlap.experiments.bench.model_step import ModelStep
from overlap.experiments.bench.parts import Compute, Transfers
from overlap.experiments.bench.setting import require_one_group
from overlap.experiments.bench.subject import Stretch, Subject
from overlap.experiments.bench.table import Timing
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime
from overlap.schedulers import Span
from overlap.sm_partition import Lane


class LayerStep(Subject):
    """One layer's forward and backward. Its maths and its transfers can also run alone."""

    kind = "layer"

    def __init__(self, config: Config, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._workload = Workload(config, runtime)
        self._layer, self._experts = self._workload.ours(runtime), Compute(self._workload)
        #: The step with the transfers left out.
        self._compute: Variant = partial(self._experts, Stream.current(runtime.device))
        self._pytorch_ms: float | None = None
        self._bytes = 0

    def step(self) -> object:
        return self._workload.step(self._layer)

    def check(self) -> None:
        self._workload.check({"this setting": self._layer})

    def take_baselines(self, bench: BenchConfig) -> None:
        self._pytorch_ms = None
        if baseline.obstacle(self.runtime.config, self._workload.local_weights()):
            return
        try:  # it holds a row for each pick, and so runs out of memory before we do
            _, step = careful.fastest(self._workload, bench)
        except CannotRun as error:
            warnings.warn(f"plain PyTorch is left out: {error}", stacklevel=2)
            return
        self._pytorch_ms = interleave({"pytorch": step}, bench, self.runtime)["pytorch"].median

    def parts(self) -> dict[str, Variant]:
        runtime = self.runtime
        experts = self._experts.under(runtime.config)
        parts: dict[str, Variant] = {
            "compute": self._compute,
            "experts": partial(experts.on_lane, runtime.engine.lanes),
        }
        if runtime.transport.ranks > 1:
            workload, transport = self._workload, runtime.transport
            # Under a capacity, a layer's calls do not count their bytes.
            in_chunks = transport.last_hop is not transport and not runtime.config.capacity_factor
            sizes = workload.sizes() if in_chunks else None
            transfers = Transfers(workload, runtime, workload.experts.num_experts, sizes)
            parts["transfers"], self._bytes = (
                transfers.there_and_back,
                sum(transfers.bytes.values()),
            )
        return parts

    def figures(self, times: dict[str, Timing]) -> dict[str, Any]:
        link = times.get("transfers")
        return {
            "times": times,
            "pytorch_ms": self._pytorch_ms,
            "link_gb_s": link and link.per_second(self._bytes / 1e9),
            "gemm_tflop_s": times["experts"].per_second(self._workload.flops / 1e12),
        }

    def stretches(self, spans: list[Span]) -> list[Stretch]:
        """A pass's traffic can hide only behind that pass's maths."""
        ms = [0.0, 0.0]
        for span in spans:
            if span.track == Lane.COMPUTE.value:
                ms[span.name.startswith("backward")] += span.end - span.start
        return [Stretch(part / sum(ms), 0.5) for part in ms]


class BlocksStep(LayerStep):
    """Transformer blocks around that layer, over several micro-batches."""

    kind = "blocks"

    def __init__(self, config: Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        blocks = Blocks(config, self._workload, self._experts)
        self._step, self._compute = blocks.step_on(runtime), blocks.without_transfers

    def step(self) -> object:
        return self._step()

    def expect(self) -> None:
        self._expected = self._step()

    def check(self) -> None:
        super().check()
        require_same_gradients(self.runtime, self._step(), self._expected, "this setting")

    def take_baselines(self, bench: BenchConfig) -> None:
        """Plain PyTorch has no paired blocks."""

    def stretches(self, spans: list[Span]) -> list[Stretch]:
        return [Stretch()]


@contextmanager
def open_harness(config: Config, group: Group) -> Iterator[Harness]:
    """The config's subject, on a runtime of its own. The ranks agree through `group`."""
    # Summed, as the baselines leave them.
    with Runtime(**Harness.plain_serial(config.runtime).keywords(expert_grads="sum")) as runtime:
        require_one_group(runtime)
        own = BlocksStep if "blocks" in config.bench.tables else LayerStep
        kind = ModelStep if config.model.transformers else own
        yield Harness(kind(config, runtime), config.bench, group)
