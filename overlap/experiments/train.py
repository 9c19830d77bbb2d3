"""The reference trainer."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F

from overlap.config import Config
from overlap.experiments.data import Text
from overlap.experiments.model import ByteTransformer
from overlap.integrations import clip_grad_norm_, param_groups, replicate
from overlap.moe import Experts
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
        model = ByteTransformer(config.model, config.train.seq_len, runtime)
        self.model = replicate(model, runtime)
        self._optimizer = torch.optim.AdamW(param_groups(self.model), lr=config.train.lr)

    def experts_path(self) -> str:
        """How the last step ran the experts."""
        return next(str(m.path) for m in self.model.modules() if isinstance(m, Experts))

    def run(self) -> Iterator[Metrics]:
        """Train, and report each step."""
        for step in range(1, self._config.steps + 1):
            yield self._step(step)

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
        (share * runtime.world_size * scale).backward()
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
