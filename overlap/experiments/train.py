"""The reference trainer."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from overlap.config import Config, RouterConfig
from overlap.errors import CheckpointError, ConfigError, OverlapError
from overlap.experiments.data import Text
from overlap.experiments.loads import Balance, balance_on
from overlap.experiments.metrics import Metrics
from overlap.experiments.model import VOCABULARY, byte_transformer
from overlap.experiments.named_model import ByteModel
from overlap.experiments.trace.recorder import Recording
from overlap.integrations import (
    clip_grad_norm_,
    dualpipev,
    forward_backward,
    fully_shard,
    load_checkpoint,
    param_groups,
    replicate,
    save_checkpoint,
)
from overlap.runtime import Runtime
from overlap.runtime.sharding import Sharded, expert_modules
from overlap.schedulers import recording

_MAX_GRAD_NORM = 1.0
#: Keeps fp16 gradients from rounding to zero.
_FP16_LOSS_SCALE = 1024.0
#: Twenty times the loss of guessing. Weights that do worse than this have blown up.
_WORST_LOSS = 20 * math.log(VOCABULARY)
#: What changes a run, but fits any checkpoint.
_UNSEEN = (
    "model.top_k",
    "model.heads",
    "train.seed",
    "train.global_batch",
    *(f"router.{key}" for key in RouterConfig.model_fields),
)


def _is_healthy(loss: float, norm: float) -> bool:
    """Weights so large that the layer norms overflow give the loss of guessing, and no gradient."""
    dead = norm == 0 and loss > 1
    return loss < _WORST_LOSS and math.isfinite(norm) and not dead


def _diverged(sign: str, step: int, saves: bool) -> OverlapError:
    kept = " The checkpoint is left as it was last saved." * saves
    return OverlapError(f"training has diverged by step {step}: {sign}.{kept} Lower train.lr")


def check_pipeline(config: Config, ranks: int) -> None:
    """Refuse a model or a batch that does not fit `runtime.pp_size`."""
    length, train = config.runtime.pp_size or 1, config.train
    if length == 1:
        return
    if ranks % length:
        raise ConfigError(f"runtime.pp_size: {length} does not divide the {ranks} rank(s)")
    for key, count in (
        ("model.layers", config.model.layers),
        ("train.microbatches", train.microbatches),
    ):
        if count < 2 * length:
            raise ConfigError(f"{key}: a pipeline of {length} ranks needs at least {2 * length}")
    if train.global_batch % (parts := ranks // length * train.microbatches):
        raise ConfigError(
            f"train.global_batch: a pipeline needs equal micro-batches, so a multiple of {parts}"
        )


class Trainer:
    """AdamW on fp32 weights, under autocast if the model's dtype is narrower."""

    def __init__(self, config: Config, runtime: Runtime, *, trace: bool = False) -> None:
        self._config, self._runtime, self._trace = config.train, runtime, trace
        #: With `trace`, that of the last step, once it has run.
        self.recording: Recording | None = None
        check_pipeline(config, runtime.world_size)
        self.text = Text(config.train)
        self._settings = config.values_of(_UNSEEN) | {
            "train.text": len(self.text),
            "train.text's content": self.text.fingerprint(),
        }
        self.dtype = config.model.torch_dtype(runtime.device)
        self._scale = _FP16_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        torch.manual_seed(config.train.seed)
        count = config.train.microbatches
        stages: Sequence[nn.Module] = (
            [ByteModel(config, runtime, VOCABULARY)]
            if config.model.transformers
            else byte_transformer(config, runtime, self._scale / count)
        )
        #: All that this rank holds, by the names in the whole model.
        self.model = nn.ModuleDict(dict(part for s in stages for part in s.named_children()))
        wrap = fully_shard if config.train.wrapper == "fsdp" else replicate
        self._stages = [wrap(stage, runtime) for stage in stages]
        self._pipeline = None
        if runtime.pp_size > 1:
            self._pipeline = dualpipev(self._stages, runtime, count, self._loss, scale_grads=False)
        #: The steps that are done. It is also the position in the data.
        self.step = 0
        #: How many of the last steps in a row were left out.
        self._skipped = 0
        self._saving: Future[None] | None = None
        self._optimizer = torch.optim.AdamW(param_groups(self.model), lr=config.train.lr)

    def experts_path(self) -> str:
        """How the last step ran the experts."""
        return str(Sharded.on(expert_modules(self.model)[0]).path)

    def loads(self) -> Balance:
        """Those of the next batch, which is not learnt from. All ranks call it."""
        with recording(self._runtime.device) as trace:
            self._backward(self.step + 1)
        self._optimizer.zero_grad()
        return balance_on(self._runtime.engine, trace.calls)

    def resume(self, checkpoint: Path) -> None:
        """Continue from a checkpoint of any number of ranks, at the config's learning rate."""
        extra = load_checkpoint(checkpoint, self.model, self._optimizer)
        step, before = extra.get("step"), extra.get("settings", {})
        if not isinstance(step, int) or step < 0 or not isinstance(before, dict):
            raise CheckpointError(f"{checkpoint} was not written by overlap train: it has no step")
        self.step = step
        changed = [key for key, was in before.items() if self._settings.get(key) != was]
        if "train.text" in changed:
            changed = [key for key in changed if key != "train.text's content"]
        if changed:
            self._warn(f"{checkpoint} was trained with another {', '.join(changed)}")
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.lr

    def run(self, checkpoint: Path | None = None) -> Iterator[Metrics]:
        """Train, and report each step before it is saved.

        A step's weights are saved only once the next batch has shown that they are healthy, so a
        run that diverges never replaces its checkpoint.
        """
        config, runtime = self._config, self._runtime
        saves, due = bool(checkpoint and config.save_every), False
        try:
            while self.step < config.steps:
                if self._trace and self.step + 1 == config.steps:
                    self.recording = Recording()
                with self.recording.recording(runtime.device) if self.recording else nullcontext():
                    start = time.perf_counter()
                    loss, norm = self._backward(self.step + 1)
                    seconds = time.perf_counter() - start
                    if checkpoint and due and _is_healthy(loss, norm):
                        self._save(checkpoint)
                        due = False
                    elif due and not self._skipped and math.isfinite(norm):
                        self._warn("a save is put off, since the run seems to have diverged")
                    start = time.perf_counter()
                    self._update(norm)
                    seconds += time.perf_counter() - start
                yield Metrics(self.step, loss, norm, config.global_batch * config.seq_len / seconds)
                if self._skipped >= config.max_skipped:
                    raise _diverged(
                        f"the last {self._skipped} steps were skipped", self.step, saves
                    )
                due = due or (saves and self.step % config.save_every == 0)
                if checkpoint and saves and self.step == config.steps:
                    self._save_last(checkpoint)
        finally:
            if self._saving:
                self._saving.result()

    def _save(self, checkpoint: Path) -> None:
        self._saving = None  # if it has failed, the call below says so
        self._saving = save_checkpoint(
            checkpoint,
            self.model,
            self._optimizer,
            {"step": self.step, "settings": self._settings},
            keep=self._config.keep,
            background=self._config.save_in_background,
        )

    def _save_last(self, checkpoint: Path) -> None:
        """No step follows, so the weights are tried on batches that are not learnt from."""
        for ahead in range(1, self._config.max_skipped + 1):
            loss, norm = self._backward(self.step + ahead)
            self._optimizer.zero_grad()
            if _is_healthy(loss, norm):
                return self._save(checkpoint)
        found = f"the weights give a loss of {loss:.4g} and a gradient norm of {norm:.4g}"
        raise _diverged(found, self.step, saves=True)

    def _warn(self, message: str) -> None:
        if self._runtime.rank == 0:
            warnings.warn(message, stacklevel=3)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Gradients are averaged over the ranks, whose shares of the batch may differ."""
        total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        tokens = self._config.global_batch * self._config.seq_len
        return total * (self._runtime.engine.stage.size * self._scale / tokens)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._runtime.device.type, self.dtype, self.dtype != torch.float32)

    def _forward(self, text: Tensor) -> Tensor:
        with self._autocast():
            return self._loss(self._stages[0](text[:, :-1]), text[:, 1:])

    def _gradients(self, text: Tensor) -> list[Tensor]:
        """Returns the micro-batches' losses, which only the head of a pipeline has."""
        if self._pipeline is None:
            parts = text.tensor_split(self._config.microbatches)
            return forward_backward(self._stages[0], self._forward, parts)
        losses: list[Tensor] = []
        with self._autocast():
            if self._runtime.pp_rank == 0:
                inputs, targets = text[:, :-1].contiguous(), text[:, 1:].contiguous()
                self._pipeline.step(inputs, target=targets, losses=losses, return_outputs=False)
            else:
                self._pipeline.step()
        return [loss.detach() for loss in losses]

    def _backward(self, step: int) -> tuple[float, float]:
        """Leave a step's clipped gradients in the model. Returns its loss and their norm."""
        runtime, scale = self._runtime, self._scale
        text = self.text.batch(step, runtime.engine.stage.rank, runtime.engine.stage.size)
        losses = self._gradients(text.to(runtime.device))
        if scale != 1:
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= scale
        norm = float(clip_grad_norm_(self.model.parameters(), _MAX_GRAD_NORM))
        runtime.check()
        total = sum(losses, torch.zeros((), device=runtime.device)) / (
            runtime.engine.stage.size * scale
        )
        if runtime.world_size > 1:
            dist.all_reduce(total)
        return float(total), norm

    def _update(self, norm: float) -> None:
        """Take the step, unless its gradients have overflowed."""
        self.step += 1
        if math.isfinite(norm):
            self._optimizer.step()
            self._skipped = 0
        else:
            self._skipped += 1
            if self._skipped == 1:
                self._warn(
                    f"step {self.step} is skipped, since its gradients are not finite. "
                    f"{self._config.max_skipped} such steps in a row end the run"
                )
        self._optimizer.zero_grad()
