"""DDP, FSDP2 and the program's other collectives, around a step that may fail."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from overlap import _torch_private as private
from overlap.distributed import world
from overlap.runtime import Runtime


def _groups(runtime: Runtime) -> dict[dist.ProcessGroup, str]:
    """Those that the wrappers use, each with a name that all its ranks have for it."""
    if (mesh := runtime.mesh) is None:
        return {}
    stage = world.stage_group(runtime.device, mesh) or dist.group.WORLD
    assert stage is not None
    return {
        group: f"a collective of the {name} group of rank {dist.get_global_rank(group, 0)}"
        for group, name in (runtime.engine.process_groups | {stage: "whole"}).items()
    }


def collectives(runtime: Runtime) -> dict[str, int]:
    """How many this rank has begun in each of those groups."""
    groups = _groups(runtime).items()
    return {name: private.collectives_issued(group, runtime.device) for group, name in groups}


def in_lockstep(runtime: Runtime) -> AbstractContextManager[None]:
    """In this context a collective of those groups begins on all its ranks, or raises on all.

    Nothing gets a rank out of a collective that a failed rank never joins. The hosts wait for each
    other before each one, so this is for steps that are not timed.
    """
    groups = _groups(runtime)

    def wait(group: dist.ProcessGroup) -> None:
        if group in groups:
            runtime.engine.group.health.meet(groups[group], group.size())

    return private.before_collectives(wait) if groups else nullcontext()


class Wrappers:
    """Those among some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        self._ddp = [m for m in modules if isinstance(m, DistributedDataParallel)]
        self._syncs = [getattr(m, "require_forward_param_sync", False) for m in self._ddp]
        sharded = [m for m in modules if isinstance(m, FSDPModule)]
        inner = {inside for m in sharded for inside in m.modules() if inside is not m}
        self._roots = [m for m in sharded if m not in inner]

    def keep_buckets(self) -> None:
        """After a step. DDP sorts its buckets after its first, which changes the order of sums."""
        for wrapper in filter(private.has_first_buckets, self._ddp):
            private.forget_backward(wrapper)

    def restore(self) -> None:
        """Whether DDP broadcasts the buffers in its next forward pass."""
        for wrapper, syncs in zip(self._ddp, self._syncs, strict=True):
            wrapper.require_forward_param_sync = syncs

    def recover(self) -> None:
        """After a pass that has raised, DDP would refuse the next, and FSDP2 lose gradients."""
        self.restore()
        for wrapper in self._ddp:
            private.forget_backward(wrapper)
        for root in self._roots:
            if hasattr(root, "reset_iter_state"):  # torch 2.11 lacks it
                root.reset_iter_state()
            else:
                private.Fsdp(root).abandon_pass()
