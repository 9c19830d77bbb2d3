"""`forward_backward`: a step's micro-batches, with the traffic of each behind another's maths."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import length_hint
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from overlap._torch_private import collectives_issued
from overlap.distributed import world
from overlap.errors import InputError, require_types
from overlap.integrations.accumulation import Accumulation
from overlap.integrations.pairing import Pairing
from overlap.runtime.engine import Engine

T = TypeVar("T")


class _Step:
    """Tells whether the ranks of a runtime are still in step after an error."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._groups: list[Any] = []
        if (mesh := engine.mesh) is not None:  # those of DDP and FSDP2
            self._groups = [world.stage_group(engine.device, mesh) or dist.group.WORLD]
            self._groups += engine.process_groups
        self._before = self._collectives()
        engine.group.health.begin_step()

    def _collectives(self) -> int:
        return sum(collectives_issued(group, self._engine.device) for group in self._groups)

    def all_raised(self, error: BaseException) -> bool:
        """Whether all have raised such an error, after the same exchanges and collectives."""
        mine = f"{type(error).__name__} {self._collectives() - self._before}"
        return self._engine.group.health.all_raised(mine, self._engine.stage.members)


def forward_backward(
    model: nn.Module,
    loss_fn: Callable[[T], Tensor],
    microbatches: Iterable[T],
    *,
    reduce_each: bool = False,
) -> list[Tensor]:
    """Do `for batch in microbatches: loss_fn(batch).backward()`, and return the detached losses.

    Each micro-batch's forward takes turns with the backward of the one before, so that one
    computes while the other's tokens travel. Every rank needs the same number of micro-batches.

    Args:
        model: What `loss_fn` calls, with its DDP or FSDP2 wrapper. That reduces the gradients once,
            in the last backward.
        loss_fn: Runs a forward pass and gives a scalar. Gradients add up, so scale it to suit.
        microbatches: Anything that `loss_fn` takes. They are drawn one at a time.
        reduce_each: Under FSDP2, reduce in every backward, so that gradients stay sharded.
    """
    require_types(model=(model, nn.Module))
    if not callable(loss_fn):
        raise InputError(f"loss_fn must be a function, not {type(loss_fn).__name__}")
    pairing, losses = Pairing(model), list[Tensor]()
    if any(engine.interleaver.paired for engine in pairing.engines):
        raise InputError("forward_backward cannot be called from its own loss_fn")

    def forward(batch: T) -> Tensor:
        loss = loss_fn(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"loss_fn must return a tensor of one number, not {got}")
        losses.append(loss.detach())
        return loss

    def failed(error: BaseException) -> None:
        pairing.give_up(error, f" in forward_backward, after {len(losses)} forward pass(es)")

    accumulation = Accumulation(model, reduce_each=reduce_each)
    loss = None
    steps = [_Step(engine) for engine in pairing.engines]
    try:
        count = length_hint(microbatches)
        with accumulation, pairing.step(several=count != 1):
            for batch in microbatches:
                if pairing.enabled and (count > 1 or loss is not None):
                    accumulation.keep_weights()
                if loss is None:
                    loss = forward(batch)
                else:
                    following = partial(forward, batch)
                    loss = pairing.run(loss.backward, following, failed, accumulation.per_side)
            if loss is not None:
                accumulation.before_last_backward(loss)
                loss.backward()
    except BaseException as error:
        in_first_forward = loss is None and isinstance(error, Exception)
        if in_first_forward and all(step.all_raised(error) for step in steps):
            accumulation.abandon_forward()
        else:
            failed(error)
        raise
    return losses
