"""The reference trainer."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from overlap.config import Config
from overlap.experiments.data import Text
from overlap.experiments.model import ByteTransformer
from overlap.integrations import (
    clip_grad_norm_,
    fully_shard,
    load_checkpoint,
    param_groups,
    replicate,
    save_checkpoint,
)
from overlap.moe import MoE
from overlap.runtime import Runtime

_MAX_GRAD_NORM = 1.0
#: Keeps fp16 gradients from rounding to zero.
_FP16_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Metrics:
    """One line of `metrics.jsonl`. The figures are for the global batch."""

    step: int
    loss: float
    grad_norm: float
    tokens_per_second: float


class Trainer:
    """AdamW on fp32 weights, under autocast if the model's dtype is narrower."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config, self._runtime = config.train, runtime
        self.text = Text(config.train)
        self.dtype = config.model.torch_dtype(runtime.device)
        torch.manual_seed(config.train.seed)
        model = ByteTransformer(config, runtime)
        self._layers = [module for module in model.modules() if isinstance(module, MoE)]
        self.model = (fully_shard if config.train.wrapper == "fsdp" else replicate)(model, runtime)
        #: The steps that are done. It is also the position in the data.
        self.step = 0
        self._optimizer = torch.optim.AdamW(param_groups(self.model), lr=config.train.lr)

    def experts_path(self) -> str:
        """How the last step ran the experts."""
        return str(self._layers[0].experts.path)

    def resume(self, checkpoint: Path) -> None:
        """Continue from a checkpoint of any number of ranks, at the config's learning rate."""
        self.step = load_checkpoint(checkpoint, self.model, self._optimizer)["step"]
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.lr

    def run(self, checkpoint: Path | None = None) -> Iterator[Metrics]:
        """Train, and report each step before it is saved."""
        every, last = self._config.save_every, self._config.steps
        while self.step < last:
            self.step += 1
            yield self._step(self.step)
            if checkpoint and every and (self.step % every == 0 or self.step == last):
                save_checkpoint(checkpoint, self.model, self._optimizer, {"step": self.step})

    def _step(self, step: int) -> Metrics:
        runtime, start = self._runtime, time.perf_counter()
        tokens = self._config.global_batch * self._config.seq_len
        text = self.text.batch(step, runtime.rank, runtime.world_size).to(runtime.device)
        with torch.autocast(runtime.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self.model(text[:, :-1])
        targets = text[:, 1:].flatten()
        share = F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum") / tokens

        # Gradients are averaged over the ranks, whose shares of the batch may differ.
        scale = _FP16_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        balance = [
            layer.balance_loss() for layer in self._layers if layer.router.config.balance_loss
        ]
        ((share * runtime.world_size + sum(balance)) * scale).backward()
        if scale != 1:
            for parameter in self.model.parameters():
                assert parameter.grad is not None
                parameter.grad /= scale
        norm = float(clip_grad_norm_(self.model.parameters(), _MAX_GRAD_NORM))
        runtime.check()
        if norm < float("inf"):  # a step that overflowed is left out
            self._optimizer.step()
        self._optimizer.zero_grad()

        total = share.detach()
        if runtime.world_size > 1:
            dist.all_reduce(total)
        loss = float(total)
        return Metrics(step, loss, norm, tokens / (time.perf_counter() - start))
