"""Keeps the copies of experts and of tensor-parallel weights equal, as DDP does for the rest."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from overlap._torch_private import after_backward, ensure_grad_hook, tensors_in
from overlap.integrations.layout import Layout
from overlap.runtime import Runtime
from overlap.runtime.sharding import expert_modules, local, name_layers, sum_partial_gradient


@torch.no_grad()
def broadcast(tensors: list[Tensor], group: dist.ProcessGroup | None) -> None:
    """Give all ranks of the group the first one's values."""
    for tensor in tensors:
        dist.broadcast(local(tensor), group=group, group_src=0)


class Replicas:
    """Averages their gradients at the end of a backward pass for which it is armed.

    That covers layers which only earlier micro-batches have used. Averaging twice changes nothing,
    so where it cannot tell whether DDP reduces, it stays armed.
    """

    @staticmethod
    def of(model: nn.Module, runtime: Runtime, layout: Layout) -> "Replicas | None":
        """None if there is nothing to average."""
        copied = runtime.replicas is not None and runtime.replicas.size() > 1
        parallel = bool(layout.parallel_parameters())
        return Replicas(model, runtime, layout, copied) if copied or parallel else None

    def __init__(self, model: nn.Module, runtime: Runtime, layout: Layout, copied: bool) -> None:
        self._runtime, self._layout = runtime, layout
        self._modules = expert_modules(model) if copied else []
        self._armed = False
        #: Whether a backward has averaged since it was armed, and whether one is about to.
        self._spent = self._queued = False
        #: Whether gradients have been added since the last average.
        self._differ = False
        sets = self._sets()
        layout.adopt(*(mesh for mesh, _ in sets))
        for mesh, parameters in sets:
            broadcast(parameters, mesh.get_group())

    def _sets(self) -> list[tuple[DeviceMesh, list[Any]]]:
        """The ranks that hold copies, with the parameters as they are now."""
        layout, experts = self._layout, [p for m in self._modules for p in m.parameters()]
        sets = ((layout.experts, experts), (layout.dense, layout.parallel_parameters()))
        return [(mesh(), parameters) for mesh, parameters in sets if parameters]

    def arm(self) -> None:
        """Average in the next backward."""
        self._armed, self._spent, self._queued = True, False, False

    def before_forward(self, reduces: bool) -> None:
        """Each time, since experts may have been moved or unfrozen."""
        if reduces:
            self.arm()
        elif self._spent:
            self._armed = False
        for _, parameters in self._sets():
            for parameter in parameters:
                if parameter.requires_grad:
                    ensure_grad_hook(parameter, self._accumulated)

    @torch.compiler.disable
    def after_forward(self, output: Any) -> Any:
        """Reentrant checkpointing nests backward passes. The output's is the outermost."""
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._queue)
        return output

    def _accumulated(self, parameter: Tensor) -> None:
        self._differ = True
        self._queue(parameter)

    def _queue(self, _: Tensor) -> None:
        if self._armed and not self._queued:
            self._queued = True
            after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        self._spent, self._queued = True, False
        if not self._differ:
            return
        self._differ = False
        used = [m for m in self._modules if any(p.grad is not None for p in m.parameters())]
        due = [(mesh, p) for mesh, some in self._sets() for p in some if p.grad is not None]
        self._runtime.engine.stage.require_in_step(
            f"the replicas' average of {len(due)} gradients of {name_layers(used)}"
        )
        for mesh, parameter in due:
            sum_partial_gradient(parameter)
            dist.all_reduce(local(parameter.grad).div_(mesh.size()), group=mesh.get_group())
