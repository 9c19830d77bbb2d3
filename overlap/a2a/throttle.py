"""Slows one direction of a mirror's link to a stated rate.

Our kernels keep to the rate row by row (`ops/throttle.cuh`). The copy engines cannot, so their
stream stands still after a copy until the slower link would have carried it.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from overlap.cuda import Plan, Source, Stream, fields_of, plus


class _Args(ctypes.Structure):
    _fields_ = (*fields_of(c_void_p, "started starts"), ("rows", c_int64), ("nanoseconds", c_float))


THROTTLE = Source("a2a/throttle.cu", "throttle", _Args)


def hold(started: float, nanoseconds: float, starts: Tensor | None, piece: int) -> None:
    """Sleep until each row of a piece of `starts`, or else one row, has had its time."""
    rows = 1 if starts is None else int(starts[piece + 1] - starts[piece])
    time.sleep(max(0, started + rows * nanoseconds / 1e9 - time.monotonic()))


class Throttle:
    """For one stream at a time. With no rate it adds nothing to a plan."""

    def __init__(self, gb_s: float | None, device: torch.device) -> None:
        self._device, self._started = device, 0.0
        self._on_device: Tensor | None = None
        self.set_rate(gb_s)

    def set_rate(self, gb_s: float | None) -> None:
        """For the plans that are lowered from now on. Earlier ones keep theirs."""
        self.gb_s = gb_s
        if gb_s and self._device.type == "cuda" and self._on_device is None:
            self._on_device = torch.empty(1, dtype=torch.int64, device=self._device)

    def start(self, plan: Plan, stream: Stream) -> None:
        """A transfer is added next, after its waits."""
        if self.gb_s and self._on_device is not None:
            self._launch(plan, stream, nanoseconds=-1)
        elif self.gb_s:
            plan.call(stream, lambda: setattr(self, "_started", time.monotonic()))

    def finish(
        self, plan: Plan, stream: Stream, row_bytes: int, starts: Any = None, piece: int = 0
    ) -> None:
        """It has been added. It moves the rows of a piece of `starts`, or else one row."""
        if self.gb_s and self._on_device is not None:
            span = None if starts is None else plus(starts, 4 * piece)
            self._launch(plan, stream, starts=span, rows=1, nanoseconds=row_bytes / self.gb_s)
        elif self.gb_s:
            plan.call(stream, self._sleep, row_bytes / self.gb_s, starts, piece)

    @contextmanager
    def carrying(
        self, plan: Plan, stream: Stream, row_bytes: int, starts: Any, piece: int
    ) -> Iterator[None]:
        """`start` and `finish`."""
        self.start(plan, stream)
        yield
        self.finish(plan, stream, row_bytes, starts, piece)

    def _launch(self, plan: Plan, stream: Stream, **fields: Any) -> None:
        plan.launch(THROTTLE, stream, blocks=1, threads=1, started=self._on_device, **fields)

    def _sleep(self, nanoseconds: float, starts: Tensor | None, piece: int) -> None:
        hold(self._started, nanoseconds, starts, piece)


UNSLOWED = Throttle(None, torch.device("cpu"))
