"""The baselines' `all_to_all_single`. For a mirror, copy engines stand in, over the same link."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from overlap.a2a import Throttle
from overlap.cuda import Cache, Plan, Stream
from overlap.errors import DeviceError, first_line
from overlap.runtime import Runtime

_PIECE_BYTES = 16 * 2**20
#: A mirror lets rows this short, which are picks or counts, cross for nothing.
_PICKS_BYTES = 128


class CannotRun(DeviceError):
    """The baseline has failed on some rank, and every rank knows."""


class _ThroughHost:
    """Sends rows out to pinned host memory and back, piece by piece, both directions at once."""

    def __init__(self, device: torch.device) -> None:
        self._out, self._back = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._host = torch.empty(0)

    def round_trip(self, source: Tensor, target: Tensor) -> None:
        """Queue the copies. The caller's stream continues after them."""
        if self._host.numel() < source.numel() or self._host.dtype != source.dtype:
            self._host = torch.empty(source.numel(), dtype=source.dtype, pin_memory=True)
        host = self._host[: source.numel()].view(source.shape)
        caller = torch.cuda.current_stream(source.device)
        self._out.wait_stream(caller)
        pieces = (
            tensor.chunk(1 + source.nbytes // _PIECE_BYTES) for tensor in (source, host, target)
        )
        for piece, half_way, to in zip(*pieces, strict=True):
            with torch.cuda.stream(self._out):
                half_way.copy_(piece, non_blocking=True)
            self._back.wait_stream(self._out)
            with torch.cuda.stream(self._back):
                to.copy_(half_way, non_blocking=True)
        caller.wait_stream(self._back)


class _Linear(torch.autograd.Function):
    """A linear map `there`, such as a collective, with its transpose `back`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Any, back: Any) -> Tensor:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad), None, None


class AllToAll:
    """Among the ranks of a runtime, real or mirrored, on the current stream."""

    def __init__(self, runtime: Runtime) -> None:
        self.ranks, self._mirrored = runtime.transport.ranks, runtime.world_size == 1
        over_pcie = runtime.device.type == "cuda" and runtime.transport.staged
        self._host = _ThroughHost(runtime.device) if self._mirrored and over_pcie else None
        self.link, self._device = Throttle(runtime.config.link_gb_s, runtime.device), runtime.device
        self._group, self._rehearsing = runtime.engine.group, False
        self._pauses = Cache[tuple[Plan, Plan]]()

    def rehearse(self, step: Callable[[], object]) -> None:
        """Run a step in which the ranks agree, before each collective, that none has failed."""
        self._rehearsing, failure = True, None
        try:
            step()
        except CannotRun:
            raise
        except (RuntimeError, MemoryError) as error:
            failure = first_line(error)
        finally:
            self._rehearsing = False
        self._agree(failure)

    def _agree(self, failure: str | None) -> None:
        if failures := list(filter(None, self._group.gather(failure, "try plain PyTorch"))):
            raise CannotRun(failures[0])

    def __call__(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Differentiable."""
        there, back = partial(self._swap, sent, received), partial(self._swap, received, sent)
        return _Linear.apply(rows, there, back) if rows.requires_grad else there(rows)

    def _swap(self, sent: list[int], received: list[int], rows: Tensor) -> Tensor:
        rows, out = rows.contiguous(), rows.new_empty((sum(received), *rows.shape[1:]))
        if self._rehearsing:
            self._agree(None)
        if not self._mirrored:
            dist.all_to_all_single(out, rows, received, sent)
        elif rows.dim() < 2 or rows[0:1].nbytes <= _PICKS_BYTES:
            out.copy_(rows)
        else:
            self._mirror(rows, out, sent[0])
        return out

    def _lower_pause(self, size: int) -> tuple[Plan, Plan]:
        before, after, stream = (
            Plan(self._device),
            Plan(self._device),
            Stream.of_caller(self._device),
        )
        self.link.start(before, stream)
        self.link.finish(after, stream, size)
        return before, after

    def _mirror(self, rows: Tensor, out: Tensor, own: int) -> None:
        size = rows[own:].nbytes
        before, after = self._pauses.get(size, self._lower_pause, size)
        before.run(None)
        if self._host is None:
            out.copy_(rows)
        else:
            out[:own] = rows[:own]
            self._host.round_trip(rows[own:], out[own:])
        after.run(None)
