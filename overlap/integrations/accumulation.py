"""Keeps DDP and FSDP2 from reducing gradients, and FSDP2 from resharding, between micro-batches."""

from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from overlap import _torch_private as private
from overlap.errors import ConfigError


class Accumulation:
    """A context for all micro-batches, with a call of `before_last_backward` in it.

    The user's own `no_sync` and `set_requires_gradient_sync` hold for the last backward too.
    """

    def __init__(self, model: nn.Module, *, reduce_each: bool) -> None:
        self._reduce_each, self._keeps_weights = reduce_each, False
        wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        self._syncing = [wrapper for wrapper in wrappers if wrapper.require_backward_grad_sync]
        if any(getattr(wrapper, "static_graph", False) for wrapper in self._syncing):
            raise ConfigError("DDP's static_graph cannot accumulate micro-batches: leave it out")
        self._fsdp = private.Fsdp(model)
        #: What FSDP2 knows of the pass that is running.
        self.per_side = self._fsdp.progress()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        for wrapper in self._syncing:
            self._undo.enter_context(wrapper.no_sync())
        self._undo.enter_context(self._fsdp.accumulating(self._reduce_each))
        return self

    def keep_weights(self) -> None:
        """From now on two passes use them at once."""
        if not self._keeps_weights:
            self._keeps_weights = True
            self._undo.enter_context(self._fsdp.keeping_weights())

    def before_last_backward(self, loss: Tensor) -> None:
        """DDP would decide this in the forward pass, when the backward before is still running."""
        self._undo.close()
        for wrapper in self._syncing:
            private.reduce_next_backward(wrapper, loss)

    def abandon_forward(self) -> None:
        """Call it outside the context, if the first forward pass has raised."""
        self._fsdp.abandon_pass()

    def __exit__(self, *_: Any) -> None:
        self._undo.close()
