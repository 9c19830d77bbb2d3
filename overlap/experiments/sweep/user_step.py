"""The user's own step as a subject, and the state that is put back after it has been timed."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from overlap.errors import InputError
from overlap.experiments.bench.subject import Subject
from overlap.experiments.bench.wrappers import Wrappers
from overlap.moe.router import Router
from overlap.runtime import Runtime
from overlap.runtime.sharding import local


def _alive() -> tuple[list[nn.Module], list[Tensor]]:
    """Every module, and every tensor that collects a gradient: a step does not name its model."""
    gc.collect()
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    objects = gc.get_objects()
    if frozen:
        gc.freeze()
    # By `type`, since `isinstance` would wake up proxies and lazy modules.
    modules = [
        one for one in objects if issubclass(type(one), nn.Module) and "_modules" in vars(one)
    ]
    tensors = (
        one
        for one in objects
        if type(one) in (Tensor, DTensor) or issubclass(type(one), nn.Parameter)
    )
    return modules, [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]


@torch.no_grad()
def _keep_values(tensor: Tensor | None, device: torch.device) -> Callable[[], None]:
    """Gives what puts them back. The copy waits in host memory."""
    if tensor is None or (mine := local(tensor)).device not in (device, torch.device("cpu")):
        return lambda: None
    if type(mine) is not Tensor or mine.layout != torch.strided or mine.is_quantized:
        return lambda: None
    saved = mine.to("cpu", copy=True)

    @torch.no_grad()
    def restore() -> None:
        if mine.shape == saved.shape and not torch.equal(mine.cpu(), saved):
            with torch.inference_mode(mine.is_inference()):
                mine.detach().copy_(saved)

    return restore


def _keep_attribute(undo: ExitStack, owner: Any, name: str, device: torch.device) -> None:
    tensor = getattr(owner, name)

    def put_back() -> None:
        if getattr(owner, name) is not tensor:
            setattr(owner, name, tensor)

    undo.callback(put_back)
    undo.callback(_keep_values(tensor, device))


class UserStep(Subject):
    """Its results are its own business, so nothing is checked but that it runs."""

    kind = "step"

    def __init__(self, step: Callable[[], object], runtime: Runtime, wrappers: Wrappers) -> None:
        super().__init__(runtime)
        self._step, self._wrappers = step, wrappers
        self.calls = 0

    def step(self) -> None:
        self.calls += 1
        before = self.runtime.engine.calls
        self._step()
        self._wrappers.keep_buckets()
        if self.runtime.engine.calls == before:
            raise InputError(
                "step calls no layer of this runtime, so no setting can change its time. If it "
                "replays a CUDA graph, pass the eager step instead"
            )

    def check(self) -> None:
        self.step()

    def recover(self) -> None:
        self._wrappers.recover()


@contextmanager
def leaving_no_trace(step: Callable[[], object], runtime: Runtime) -> Iterator[UserStep]:
    """Afterwards the gradients and the routers' loads are as they were.

    So are the modules' buffers, unless the step has run an optimizer: they then belong to the
    new weights.
    """
    device, (modules, leaves), updates = runtime.device, _alive(), list[None]()
    wrappers = Wrappers(m for m in modules if any(x in runtime.engine.modules for x in m.modules()))
    with ExitStack() as undo:
        undo.callback(wrappers.restore)
        for leaf in leaves:
            _keep_attribute(undo, leaf, "grad", device)
        for router in (module for module in modules if isinstance(module, Router)):
            _keep_attribute(undo, router, "load", device)
            _keep_attribute(undo, router, "last_load", device)
        buffers = [_keep_values(b, device) for m in modules for b in m.buffers(recurse=False)]
        undo.enter_context(register_optimizer_step_post_hook(lambda *_: updates.append(None)))
        try:
            yield UserStep(step, runtime, wrappers)
        finally:
            for restore in () if updates else buffers:
                restore()
    if updates and runtime.rank == 0:
        warnings.warn(
            f"step has run an optimizer {len(updates)} times, so the weights have been trained. "
            "To keep them, pass a step that only runs forward and backward",
            stacklevel=1,
        )
