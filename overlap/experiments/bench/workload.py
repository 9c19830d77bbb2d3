"""A layer with random inputs, and the check of its results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from overlap.config import Config
from overlap.errors import OverlapError
from overlap.experiments import loads, reference, routing
from overlap.experts import Weights
from overlap.moe import MoE
from overlap.moe.layer import Experts
from overlap.runtime import Runtime
from overlap.runtime.sharding import local
from overlap.runtime.spec import spec_of
from overlap.schedulers import costs

#: Takes x, ids, routing weights and this rank's experts.
Layer = Callable[[Tensor, Tensor, Tensor, Weights], Tensor]

_RESULTS = ("output", "input gradient", "routing gradient", "gate_up gradient", "down gradient")
#: For the worst row. A misrouted token is off by about 0.3 or more.
_TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 0.002}
#: The least difference before a rounding to FP8 can make one of an eighth after it.
_FP8_TOLERANCE = 0.15


class Tokens:
    """One rank's random tokens, their picks, and a gradient for their outputs."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        model, count, device = config.model, config.bench.tokens, runtime.device
        self.dtype, self.fp8_experts = model.torch_dtype(device), model.expert_dtype == "fp8"
        random = torch.Generator(device).manual_seed(config.train.seed + 1 + runtime.rank)
        self.x, self.grad = (
            torch.randn(count, model.hidden_size, generator=random, device=device, dtype=self.dtype)
            for _ in range(2)
        )
        self.ids = routing.picks(config, count, random, runtime.rank)
        self.weights = torch.randn(count, model.top_k, generator=random, device=device).softmax(1)


@dataclass(frozen=True)
class _Ours:
    experts: Experts

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, _: Weights) -> Tensor:
        return self.experts(x, ids, weights)


class Workload(Tokens):
    """The tokens with a layer."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        model, self.runtime = config.model, runtime
        sizes = (model.hidden_size, model.intermediate_size, model.num_experts, model.top_k)
        self._layer = partial(MoE, *sizes, dtype=self.dtype, expert_dtype=model.expert_dtype)
        torch.manual_seed(config.train.seed)
        self.moe = self._layer(runtime)
        self.experts: Experts = self.moe.experts
        self._expected: dict[tuple[object, ...], list[Tensor]] = {}
        self.flops = 18 * self.ids.numel() * model.hidden_size * model.intermediate_size

    def route(self, ids: Tensor) -> None:
        """Give the tokens other picks."""
        self.ids, self._expected = ids, {}

    def local_weights(self) -> Weights:
        """This rank's experts, differentiably."""
        return self.experts.weights().map(local)

    def sizes(self) -> costs.Layer:
        """What `auto` knows of the layer."""
        weights, experts, top_k = self.local_weights(), self.experts.num_experts, self.ids.shape[1]
        return spec_of(
            self.runtime.engine, weights, None, experts, top_k, self.fp8_experts, 1
        ).sizes

    def experts_on(self, runtime: Runtime) -> Experts:
        """Our experts on `runtime`, with the same parameters."""
        if runtime is self.runtime:
            return self.experts
        experts = self._layer(runtime).experts
        experts.gate_up_proj, experts.down_proj = self.experts.parameters()
        return experts

    def ours(self, runtime: Runtime) -> Layer:
        """The same as a `Layer`."""
        return _Ours(self.experts_on(runtime))

    def step(self, layer: Layer) -> list[Tensor]:
        """Forward and backward. Gives this rank's part of the `_RESULTS`."""
        x, weights = self.x.detach(), self.weights.detach()
        leaves = (x.requires_grad_(), weights.requires_grad_(), *self.experts.parameters())
        y = layer(x, self.ids, weights, self.local_weights())
        return [y.detach(), *map(local, torch.autograd.grad(y, leaves, self.grad))]

    def _played(self, runtime: Runtime) -> tuple[Tensor, int]:
        """The picks that count under `mirror_rank`, and how many times."""
        played, ranks = runtime.config.mirror_rank, runtime.transport.ranks
        if played is None:
            return self.ids, 1
        physical, experts = loads.levelled(runtime.engine, self.ids, self.experts.num_experts)
        holders = physical // (experts // ranks)
        played = int(holders[holders >= 0].bincount().argmax()) if played == "busiest" else played
        return torch.where(holders == played, self.ids, -1), ranks

    def _reference(self, fp8: bool, on: Runtime) -> list[Tensor]:
        """Every rank runs a plain loop over its experts on one rank's tokens after another's.

        Between two collectives the ranks agree that none has run out of memory, and so none waits.
        """
        rank, ranks = self.runtime.rank, self.runtime.world_size
        attempt = partial(self.runtime.engine.group.attempt, purpose="work out the reference")
        experts = self.local_weights().map(lambda weight: weight.detach().requires_grad_())
        count, fp8_experts = len(experts.down), fp8 and self.fp8_experts
        picks, times = self._played(on)

        def loop(x: Tensor, ids: Tensor, weights: Tensor, grad: Tensor) -> list[Any]:
            x, weights = x.detach().float().requires_grad_(), weights.detach().requires_grad_()
            ids = torch.where(ids < 0, ids, ids % count) if ranks == 1 else ids - rank * count
            y = reference.experts(x, ids, weights, experts, fp8_rows=fp8, fp8_experts=fp8_experts)
            y.backward(grad.float() * times)
            return [y.detach() * times, x.grad, weights.grad]

        inputs = (self.x, picks, self.weights, self.grad)
        for source in range(ranks):
            theirs = attempt(
                lambda: [t.clone(memory_format=torch.contiguous_format) for t in inputs]
            )
            for part in theirs if ranks > 1 else ():
                dist.broadcast(part, source)
            results = attempt(partial(loop, *theirs))
            for part in results if ranks > 1 else ():
                dist.all_reduce(part)
            if source == rank:
                mine = results
        return [*mine, *(w.grad for w in (experts.gate_up, experts.down) if w.grad is not None)]

    def check(self, variants: dict[str, Layer]) -> None:
        """Raise, on every rank, if a variant differs from the fp32 reference in any row.

        For our variants the reference rounds to FP8 where they do. The baselines never use FP8.
        """
        rounds = self.fp8_experts or self.runtime.config.dispatch_dtype == "fp8"
        for name, layer in variants.items():
            fp8 = rounds and isinstance(layer, _Ours)
            on = layer.experts.runtime if isinstance(layer, _Ours) else self.runtime
            played = on.config.mirror_rank
            key = (fp8,) if played is None else (fp8, played, loads.Slots.of(on.engine))
            if key not in self._expected:
                self._expected = {k: v for k, v in self._expected.items() if len(k) == 1}
                self._expected[key] = self._reference(fp8, on)
            limit = _FP8_TOLERANCE if fp8 and self.fp8_experts else _TOLERANCE[self.dtype]
            pairs = zip(self.step(layer), self._expected[key], strict=True)
            for what, pair in zip(_RESULTS, pairs, strict=True):
                require_close(self.runtime, [pair], limit, f"{name} is wrong: a row of its {what}")


def require_close(
    runtime: Runtime, pairs: Iterable[tuple[Tensor, Tensor]], limit: float, which_row: str
) -> None:
    """Raise, on every rank, if a row of any (result, expected) pair is off by over `limit`."""
    error = max(max(map(reference.worst_row, *map(_parts, pair))) for pair in pairs)
    if (error := max(runtime.engine.group.gather(error, "compare results"))) > limit:
        raise OverlapError(f"{which_row} is off by {error:.3g}")


def _parts(tensor: Tensor) -> Sequence[Tensor]:
    """Expert by expert, so that the comparison needs little memory."""
    return tensor.unbind() if tensor.dim() == 3 else [tensor]
