"""DDP and FSDP2 around a step that may fail."""

from collections.abc import Iterable

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from overlap._torch_private import Fsdp


class Wrappers:
    """Those among some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        self._ddp = [m for m in modules if isinstance(m, DistributedDataParallel)]
        self._syncs = [getattr(m, "require_forward_param_sync", False) for m in self._ddp]
        sharded = [m for m in modules if isinstance(m, FSDPModule)]
        inner = {inside for m in sharded for inside in m.modules() if inside is not m}
        self._roots = [m for m in sharded if m not in inner]

    def skip_broadcast(self) -> None:
        """Of the buffers, in DDP's next forward. Ranks would be stuck in it if one had failed."""
        for wrapper in self._ddp:
            wrapper.require_forward_param_sync = False

    def restore(self) -> None:
        """Undo `skip_broadcast`."""
        for wrapper, syncs in zip(self._ddp, self._syncs, strict=True):
            wrapper.require_forward_param_sync = syncs

    def recover(self) -> None:
        """After a pass that has raised, FSDP2 would lose gradients in silence."""
        for root in self._roots:
            if hasattr(root, "reset_iter_state"):  # torch 2.11 lacks it
                root.reset_iter_state()
            else:
                Fsdp(root).abandon_forward()
