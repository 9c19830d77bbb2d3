"""Many calls of a layer whose every result is known exactly.

Expert e only rotates a row by e channels. The rows are small whole numbers, so every sum is exact
even in bf16, and a row that is stale, lost or sent to the wrong expert shows.
"""

import random
import time
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.experts import Activation
from overlap.runtime import Runtime

_LOCAL_EXPERTS, _TOP_K = 2, 4
#: The sum of a token's picks stays within bf16's eight bits.
_VALUES = 256 // _TOP_K
#: The most tokens of a call, and their width.
_SIZES = {"cuda": (8192, 1024), "cpu": (48, 32)}
#: A hot expert gets them all.
_MOST_OF_ALL_RANKS = 2**18
#: So many later calls come between a forward pass and its backward pass.
_LAG = 2
_IDENTITY = Activation("relu", gated=False)


class _Open(NamedTuple):
    """A call whose backward pass has yet to run."""

    x: Tensor
    ids: Tensor
    y: Tensor


def _rotated(rows: Tensor, ids: Tensor, sign: int) -> Tensor:
    """For each token, the sum over its picks of its row, rotated by the pick's id."""
    channels, total = torch.arange(rows.shape[1], device=rows.device), torch.zeros_like(rows)
    for picks in ids.split(1, dim=1):
        total += rows.gather(1, (channels - sign * picks) % rows.shape[1]) * (picks >= 0)
    return total


class Soak:
    """One rank's part. The host waits for the GPU no more often than a layer makes it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._device = runtime, runtime.device
        tokens, self._hidden = _SIZES[self._device.type]
        self._most_tokens = min(tokens, _MOST_OF_ALL_RANKS // runtime.ep_size)
        self._dtype = torch.bfloat16 if self._device.type == "cuda" else torch.float32
        self._experts = _LOCAL_EXPERTS * runtime.ep_size
        #: All ranks draw the kind of each call alike, and its contents by themselves.
        self._shared_dice, self._dice = random.Random(0), random.Random(1 + runtime.rank)
        self._values = torch.Generator(self._device).manual_seed(runtime.rank)

        same = torch.eye(self._hidden, dtype=self._dtype, device=self._device)
        ids = range(_LOCAL_EXPERTS * runtime.ep_rank, _LOCAL_EXPERTS * (runtime.ep_rank + 1))
        self._up = torch.stack([same] * _LOCAL_EXPERTS).requires_grad_()
        self._down = torch.stack([same.roll(expert, 0) for expert in ids]).requires_grad_()
        self._wrong = torch.zeros((), dtype=torch.int64, device=self._device)

    def _draw(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._values, device=self._device)

    def _rows(self, tokens: int) -> Tensor:
        return self._draw(1, _VALUES, tokens, self._hidden).to(self._dtype)

    def _pause(self) -> None:
        if self._dice.random() < 0.05:
            time.sleep(self._dice.random() * 5e-3)

    def _forward(self) -> _Open:
        """Calls are large or small, and one in eight has a hot expert."""
        most = self._most_tokens // self._shared_dice.choice([1, 1, 4, 16])
        tokens, hot = self._dice.randint(0, most), self._shared_dice.randrange(8 * self._experts)
        x, ids = self._rows(tokens).requires_grad_(), self._draw(-1, self._experts, tokens, _TOP_K)
        if hot < self._experts:
            ids[:, : _TOP_K - 1] = hot
        self._pause()
        weights = torch.ones(ids.shape, device=self._device)
        y = self._runtime.experts(x, ids, weights, self._up, self._down, _IDENTITY)
        self._compare(y.detach(), _rotated(x.detach(), ids, 1))
        return _Open(x, ids, y)

    def _backward(self, call: _Open) -> None:
        grad = self._rows(len(call.x))
        self._pause()
        got, *_ = torch.autograd.grad(call.y, (call.x, self._up, self._down), grad)
        self._compare(got, _rotated(grad, call.ids, -1))

    def _compare(self, got: Tensor, expected: Tensor) -> None:
        self._wrong += (got != expected).any(1).sum()

    def wrong_rows(self, rounds: int) -> int:
        """Make so many calls, each with its backward pass. Every rank calls it."""
        calls = deque[_Open]()
        for _ in range(rounds):
            calls.append(self._forward())
            if len(calls) > _LAG:
                self._backward(calls.popleft())
        for call in calls:
            self._backward(call)
        self._runtime.check()
        return int(self._wrong)
