"""Keeps the copies of each expert equal, as DDP does for the dense parameters."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from overlap._torch_private import after_backward, ensure_grad_hook, tensors_in
from overlap.runtime import Runtime
from overlap.runtime.sharding import expert_modules, local, name_layers


@torch.no_grad()
def broadcast(tensors: list[Tensor], group: dist.ProcessGroup | None) -> None:
    """Give all ranks of the group the first one's values."""
    for tensor in tensors:
        dist.broadcast(local(tensor), group=group, group_src=0)


class ExpertReplicas:
    """Averages the experts' gradients at the end of a backward pass for which it is armed.

    That covers layers which only earlier micro-batches have used. Averaging twice changes nothing,
    so where it cannot tell whether DDP reduces, it stays armed.
    """

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        self._runtime, self._modules = runtime, expert_modules(model)
        self._armed = False
        #: Whether a backward has averaged since it was armed, and whether one is about to.
        self._spent = self._queued = False
        #: Whether gradients have been added since the last average.
        self._differ = False
        broadcast([p for module in self._modules for p in module.parameters()], self._group())

    def _group(self) -> dist.ProcessGroup:
        assert self._runtime.replicas is not None
        return self._runtime.replicas.get_group()

    def arm(self) -> None:
        """Average in the next backward."""
        self._armed, self._spent, self._queued = True, False, False

    def before_forward(self, reduces: bool) -> None:
        """Each time, since experts may have been moved or unfrozen."""
        if reduces:
            self.arm()
        elif self._spent:
            self._armed = False
        for module in self._modules:
            for parameter in module.parameters():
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
        self._differ, group = False, self._group()
        used = [m for m in self._modules if any(p.grad is not None for p in m.parameters())]
        grads = [p.grad for module in used for p in module.parameters() if p.grad is not None]
        self._runtime.engine.stage.require_in_step(
            f"the replicas' average of {len(grads)} gradients of {name_layers(used)}"
        )
        for grad in grads:
            dist.all_reduce(local(grad).div_(group.size()), group=group)
