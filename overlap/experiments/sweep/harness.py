"""What stays the same while the overlap's settings change: the workload and its baselines."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

from overlap.config import Config, RuntimeConfig
from overlap.cuda import Stream
from overlap.errors import ConfigError
from overlap.experiments.bench import baseline
from overlap.experiments.bench.blocks import Blocks
from overlap.experiments.bench.parts import Compute
from overlap.experiments.bench.step import SERIAL, fastest_serial
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Workload
from overlap.runtime import Runtime

#: The keys of `runtime:` that change how a step runs, but neither its work nor its link.
KNOBS = (
    "comm_sms",
    "partition",
    "schedule",
    "chunks",
    "bytes_in_flight",
    "confine_dense",
    "gemm_tile",
)


def without_knobs(config: Config) -> Config:
    """Equal for configs that can share a harness."""
    defaults = RuntimeConfig()
    return config.updated({f"runtime.{key}": getattr(defaults, key) for key in KNOBS})


class Harness:
    """The step is the layer's, or whole blocks' if `bench.tables` names them."""

    def __init__(self, config: Config) -> None:
        self.config = without_knobs(config)
        with ExitStack() as stack:
            base = self._runtime(self.config, **SERIAL)
            self.base = stack.enter_context(base)
            if base.ep_size < base.world_size:
                raise ConfigError("runtime.ep_size: a benchmark is one expert group")
            self.workload = Workload(config, base)
            self.experts = Compute(self.workload)
            self._blocks = (
                Blocks(config, self.workload, self.experts)
                if "blocks" in config.bench.tables
                else None
            )
            #: The step with the transfers left out.
            self.compute: Variant = partial(self.experts, Stream.current(base.device))
            if self._blocks is not None:
                self.compute = self._blocks.without_transfers
            self._stack = stack.pop_all()

    @staticmethod
    def _runtime(config: Config, **changes: Any) -> Runtime:
        # Summed, as the baselines leave them.
        return Runtime(**config.runtime.keywords(expert_grads="sum", **changes))

    def checked_step(self, runtime: Runtime) -> Variant:
        """Raises if its results are wrong."""
        layer = self.workload.ours(runtime)
        self.workload.check({"this setting": layer})
        if self._blocks is None:
            return partial(self.workload.step, layer)
        self._blocks.check({"serial": self.base, "this setting": runtime})
        return self._blocks.step_on(runtime)

    @contextmanager
    def running(self, config: Config) -> Iterator[tuple[Runtime, Variant]]:
        """A runtime with the config's knobs, and the step on it."""
        with self._runtime(config) as runtime:
            yield runtime, self.checked_step(runtime)

    def serial(self) -> Variant:
        """The serial step at its best pace."""
        return self.checked_step(fastest_serial(self.workload, self.config.bench, self._stack))

    def pytorch_ms(self) -> float | None:
        """The time of plain PyTorch's step, if it can run."""
        if self._blocks is not None or not baseline.can_run(self.workload.local_weights()):
            return None
        layer = baseline.ExpertParallel(self.base)
        step = partial(self.workload.step, layer)
        try:  # it holds a row for each pick, and so runs out of memory before we do
            layer.rehearse(step)
        except baseline.CannotRun as error:
            warnings.warn(f"plain PyTorch is left out: {error}", stacklevel=2)
            return None
        self.workload.check({"pytorch": layer})
        return interleave({"pytorch": step}, self.config.bench, self.base)["pytorch"].median

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
