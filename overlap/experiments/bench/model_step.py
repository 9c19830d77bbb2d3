"""The training step of `model.transformers`, and the tables that time it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from overlap.config import NO_MIRROR, Config
from overlap.errors import ConfigError, OverlapError
from overlap.experiments import named_model, timeline
from overlap.experiments.bench.harness import Harness
from overlap.experiments.bench.subject import Subject
from overlap.experiments.bench.table import Row, Table, hidden_share
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.wrappers import Wrappers
from overlap.experiments.trace.account import account_on
from overlap.integrations import forward_backward, fully_shard, replicate
from overlap.runtime import Runtime
from overlap.runtime.sharding import Sharded, expert_modules, local

#: Rounding flips a few near-tied picks from layer to layer, so only sizes can be compared.
_TOLERANCE = 0.1
#: A gradient this much smaller than the largest may be nothing but rounding.
_NEGLIGIBLE = 1e-3


class ModelStep(Subject):
    """`train.microbatches` of `bench.tokens` random tokens each, with no optimizer."""

    kind = "model"

    def __init__(self, config: Config, runtime: Runtime, *, folded: int = 1) -> None:
        super().__init__(runtime)
        train, device = config.train, runtime.device
        if config.bench.tokens % train.seq_len:
            raise ConfigError(f"bench.tokens: must be a multiple of train.seq_len, {train.seq_len}")
        model = named_model.build(config, runtime, config.model.torch_dtype(device), folded=folded)
        random = torch.Generator().manual_seed(train.seed + 1 + runtime.rank)
        shape = (train.microbatches, config.bench.tokens // train.seq_len, train.seq_len)
        self._text = torch.randint(model.config.vocab_size, shape, generator=random).to(device)
        self.tokens, self._seed = self._text.numel(), train.seed
        wrap = fully_shard if train.wrapper == "fsdp" and runtime.world_size > 1 else replicate
        self.model = wrap(model, runtime)
        self._wrappers = Wrappers(self.model.modules())

    def _loss(self, text: Tensor) -> Tensor:
        return self.model(input_ids=text, labels=text).loss / len(self._text)

    def step(self) -> list[Tensor]:
        """Gives the micro-batches' losses."""
        self.model.zero_grad()
        return forward_backward(self.model, self._loss, self._text.unbind())

    def plain_loop(self) -> None:
        """The same step without `forward_backward`, for one process."""
        self.model.zero_grad()
        for text in self._text:
            self._loss(text).backward()

    def sizes(self) -> dict[str, float]:
        """Run a step. Gives its loss, and the norm of this rank's part of each gradient."""
        torch.manual_seed(self._seed)
        found = {"the loss": torch.stack(self.step()).sum()}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                norm = torch.linalg.vector_norm(local(parameter.grad), dtype=torch.float32)
                found[f"the gradient of {name}"] = norm
        return dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True))

    def require_sizes(self, expected: dict[str, float], whose: str) -> None:
        """Run a step. Raise, on every rank, unless its `sizes` are the expected ones."""
        got, floor = self.sizes(), _NEGLIGIBLE * max(list(expected.values())[1:])
        wrong = [
            f"{name} is {got.get(name, 0):.4g}, but {want:.4g} {whose}"
            for name, want in expected.items()
            if not abs(got.get(name, 0) - want) <= _TOLERANCE * max(want, floor)
        ]
        for some in filter(None, self.runtime.engine.group.gather(wrong[:1], "compare results")):
            raise OverlapError(f"this setting is wrong: the size of {some[0]}")

    def expect(self) -> None:
        self._expected = self.sizes()

    def check(self) -> None:
        self.require_sizes(self._expected, "under the serial schedule")

    def recover(self) -> None:
        self._wrappers.recover()


def _title(config: Config) -> str:
    count = config.train.microbatches
    return f"{config.model.layers} layers of {config.model.transformers}, {count} micro-batches"


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The `step` table."""
    subject, settings = ModelStep(config, runtime), runtime.config
    harness = Harness(subject, config.bench, runtime.engine.group)
    serial = harness.serial(settings)
    harness.check(settings)
    steps = {"serial": (serial, subject.step), "overlapped": (settings, subject.step)}
    times = subject.figures(harness.time(steps))["times"]
    harness.use(settings)
    summary = {"speed-up over serial": times["serial"].median / times["overlapped"].median}
    if runtime.transport.ranks > 1:
        summary["hidden"] = hidden_share(times, "overlapped")
    rows = [
        Row(name, times[name], {"tokens/s": times[name].per_second(subject.tokens)})
        for name in ("compute", *steps)
    ]
    notes = [
        f"Experts: {Sharded.on(expert_modules(subject.model)[0]).path}.",
        "compute is the serial step less the transfers in its timeline.",
    ]
    yield Table("step", _title(config), rows, summary, notes, timeline.of(subject.step, runtime))


def measure_local(config: Config, runtime: Runtime) -> Iterator[Table]:
    """The `local` table, which also holds a trace's exposed time against step less `local`."""
    if runtime.world_size > 1:
        raise ConfigError("bench.tables: the local table is for one process")
    with Runtime(**runtime.config.keywords(**NO_MIRROR)) as one_rank:
        alone = ModelStep(config, one_rank, folded=runtime.transport.ranks)
        ours = ModelStep(config, runtime)
        ours.require_sizes(alone.sizes(), "on one rank")
        variants: dict[str, Variant] = {"local": alone.step, "step": ours.step}
        variants["plain loop"] = ours.plain_loop
        times = interleave(variants, config.bench, runtime)
    traces = [timeline.of(ours.step, runtime) for _ in range(3)]
    _, exposed, _ = sorted(account_on(runtime.engine, spans).exposed_total for spans in traces)
    step, maths = times["step"].median, times["local"].median
    summary = {
        "step / local": step / maths,
        "step / plain loop": step / times["plain loop"].median,
        "(step - local) / step": 1 - maths / step,
        "exposed in a trace / step": exposed / step,
    }
    yield Table("local", _title(config), [Row(*pair) for pair in times.items()], summary)
