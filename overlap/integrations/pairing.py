"""Runs one micro-batch's backward beside another's forward, each as if it were alone."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn

from overlap._torch_private import (
    Attributes,
    backward_on_another_stream,
    mode_flags,
    python_modes,
    sm_carveout,
)
from overlap.cuda import Stream
from overlap.integrations.wrapped import ADAPTER_SWITCHES
from overlap.patching import changed
from overlap.runtime.engine import Engine
from overlap.runtime.sharding import Sharded
from overlap.schedulers import tracing

T = TypeVar("T")


def _like_caller(function: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """`function`, for another thread, with the settings that PyTorch keeps for each thread."""
    casts = [
        torch.autocast(kind, torch.get_autocast_dtype(kind))
        for kind in {"cpu", device.type}
        if torch.is_autocast_enabled(kind)
    ]
    grad, stream, modes = torch.is_grad_enabled(), Stream.current(device), python_modes()

    def run() -> None:
        with ExitStack() as stack:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            for cast in casts:
                stack.enter_context(cast)
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(stream.use())
            stack.enter_context(modes)
            # Autograd's own thread for a GPU would wait for its turn, and hold up every other use.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            function()

    variables = contextvars.copy_context()
    return lambda: variables.run(run)


class _Sides:
    """State of the whole process of which each side needs its own copy.

    That is the random state, which recomputation rewinds, and some attributes. It is swapped
    twice in a block. A model has thousands of attributes, so only those that differ are set.
    """

    def __init__(self, device: torch.device, attributes: Attributes) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._attributes = attributes
        self._states, self._values = self._read()

    def _read(self) -> tuple[list[torch.Tensor], list[list[Any]]]:
        states = [generator.get_state() for generator in self._generators]
        return states, [list(map(attrgetter(name), owners)) for name, owners in self._attributes]

    def swap(self) -> None:
        states, values = self._states, self._values
        self._states, self._values = self._read()
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        for (name, owners), new, old in zip(self._attributes, values, self._values, strict=True):
            for owner, value in zip(owners, new, strict=True) if new != old else ():
                setattr(owner, name, value)


def _switches(roots: Sequence[nn.Module]) -> Attributes:
    """What a loss turns off and on around a pass of a teacher, or of a PEFT model's reference."""
    modules = [module for root in roots for module in root.modules()]
    names = ("training", *ADAPTER_SWITCHES)
    return [
        ("requires_grad", [p for module in modules for p in module.parameters(recurse=False)]),
        *((name, [module for module in modules if name in vars(module)]) for name in names),
    ]


class Pairing:
    """Pairs the passes of some modules, if their runtimes ask for it and there is traffic."""

    def __init__(self, *modules: nn.Module) -> None:
        self._modules = modules
        marks = [mark for root in modules for m in root.modules() if (mark := Sharded.of(m))]
        self.engines: list[Engine] = list(dict.fromkeys(mark.engine for mark in marks))
        self.enabled = (
            bool(marks)
            and all(engine.pairs for engine in self.engines)
            and not any(mark.users_own for mark in marks)
        )

    def give_up(self, error: BaseException, where: str = "") -> None:
        """Without this side the order of exchanges is no longer the other ranks'."""
        for engine in self.engines:
            if engine.transport.health.ranks > 1:
                engine.give_up(error, where)

    def run(
        self,
        backward: Callable[[], object],
        forward: Callable[[], T],
        failed: Callable[[BaseException], None],
        per_side: Attributes = (),
    ) -> T:
        """Returns what `forward` does. Unless `enabled`, they run one after the other."""
        if not self.enabled:
            backward()
            return forward()
        device, interleaver = self.engines[0].device, self.engines[0].interleaver
        swap = _Sides(device, [*per_side, *_switches(self._modules), *mode_flags()]).swap

        def second() -> T:
            if tracing.current is not None:  # the backward has given way inside a layer
                tracing.current.leave_layer()
            return forward()

        with ExitStack() as undo:
            for engine in self.engines[1:]:
                undo.callback(setattr, engine, "interleaver", engine.interleaver)
                engine.interleaver = interleaver
            return interleaver.run(_like_caller(backward, device), second, swap, failed)

    @contextmanager
    def step(self, *, several: bool = True) -> Iterator[None]:
        """Surrounds all of a step's micro-batches, of which there may be `several`."""
        in_pairs = self.enabled and several
        marks = [(engine.automatic, "in_pairs", in_pairs) for engine in self.engines]
        with changed(marks), self._dense_layers():
            yield

    @contextmanager
    def _dense_layers(self) -> Iterator[None]:
        """If they are confined, make a stream on the compute SMs the current one."""
        engine = self.engines[0] if self.enabled else None
        if engine is None or not engine.confines_dense:
            yield
            return
        caller, lane = Stream.current(engine.device), engine.partition.dense
        lane.wait(caller.record())
        try:
            with lane.use(), sm_carveout(caller.sms - lane.sms), backward_on_another_stream():
                yield
        finally:
            caller.wait(lane.record())
