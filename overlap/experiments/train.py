"""The reference trainer."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from overlap.config import Config, RouterConfig
from overlap.errors import ConfigError
from overlap.experiments.data import Text
from overlap.experiments.model import byte_transformer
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
from overlap.moe import MoE
from overlap.runtime import Runtime
from overlap.schedulers import Span, recording

_MAX_GRAD_NORM = 1.0
#: Keeps fp16 gradients from rounding to zero.
_FP16_LOSS_SCALE = 1024.0
#: What changes a run, but fits any checkpoint. The text is known by its size.
_UNSEEN = (
    "model.top_k",
    "model.heads",
    "train.seed",
    "train.global_batch",
    *(f"router.{key}" for key in RouterConfig.model_fields),
)


@dataclass(frozen=True)
class Metrics:
    """One line of `metrics.jsonl`. The figures are for the global batch."""

    step: int
    loss: float
    grad_norm: float
    tokens_per_second: float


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
        #: With `trace`, this rank's for the last step.
        self.timeline: list[Span] = []
        check_pipeline(config, runtime.world_size)
        self.text = Text(config.train)
        self._settings = config.values_of(_UNSEEN) | {"train.text": len(self.text)}
        self.dtype = config.model.torch_dtype(runtime.device)
        self._scale = _FP16_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        torch.manual_seed(config.train.seed)
        count = config.train.microbatches
        stages = byte_transformer(config, runtime, self._scale / count)
        #: All that this rank holds, by the names in the whole model.
        self.model = nn.ModuleDict(dict(part for s in stages for part in s.named_children()))
        wrap = fully_shard if config.train.wrapper == "fsdp" else replicate
        self._stages = [wrap(stage, runtime) for stage in stages]
        self._pipeline = None
        if runtime.pp_size > 1:
            self._pipeline = dualpipev(self._stages, runtime, count, self._loss, scale_grads=False)
        #: The steps that are done. It is also the position in the data.
        self.step = 0
        self._optimizer = torch.optim.AdamW(param_groups(self.model), lr=config.train.lr)

    def experts_path(self) -> str:
        """How the last step ran the experts."""
        return str(next(m for m in self.model.modules() if isinstance(m, MoE)).experts.path)

    def resume(self, checkpoint: Path) -> None:
        """Continue from a checkpoint of any number of ranks, at the config's learning rate."""
        extra = load_checkpoint(checkpoint, self.model, self._optimizer)
        self.step = extra["step"]
        before = extra.get("settings", {})
        changed = [key for key, was in before.items() if self._settings.get(key) != was]
        if changed and self._runtime.rank == 0:
            warnings.warn(
                f"{checkpoint} was trained with another {', '.join(changed)}", stacklevel=2
            )
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.lr

    def run(self, checkpoint: Path | None = None) -> Iterator[Metrics]:
        """Train, and report each step before it is saved."""
        every, last = self._config.save_every, self._config.steps
        while self.step < last:
            self.step += 1
            if self._trace and self.step == last:
                with recording(self._runtime.device) as trace:
                    metrics = self._step(self.step)
                self.timeline = trace.spans()
            else:
                metrics = self._step(self.step)
            yield metrics
            if checkpoint and every and (self.step % every == 0 or self.step == last):
                extra = {"step": self.step, "settings": self._settings}
                save_checkpoint(checkpoint, self.model, self._optimizer, extra)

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

    def _step(self, step: int) -> Metrics:
        runtime, scale, start = self._runtime, self._scale, time.perf_counter()
        tokens = self._config.global_batch * self._config.seq_len
        text = self.text.batch(step, runtime.engine.stage.rank, runtime.engine.stage.size)
        losses = self._gradients(text.to(runtime.device))
        if scale != 1:
            for parameter in self.model.parameters():
                assert parameter.grad is not None
                parameter.grad /= scale
        norm = float(clip_grad_norm_(self.model.parameters(), _MAX_GRAD_NORM))
        runtime.check()
        if norm < float("inf"):  # a step that overflowed is left out
            self._optimizer.step()
        self._optimizer.zero_grad()

        total = sum(losses, torch.zeros((), device=runtime.device)) / (
            runtime.engine.stage.size * scale
        )
        if runtime.world_size > 1:
            dist.all_reduce(total)
        loss = float(total)
        return Metrics(step, loss, norm, tokens / (time.perf_counter() - start))
