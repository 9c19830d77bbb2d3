"""`forward_backward`: a step's micro-batches, with the traffic of each behind another's maths."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import length_hint
from typing import TypeVar

from torch import Tensor, nn

from overlap.errors import InputError, require_types
from overlap.integrations.accumulation import Accumulation
from overlap.integrations.pairing import Pairing

T = TypeVar("T")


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
    try:
        with accumulation, pairing.dense_layers():
            several = length_hint(microbatches) > 1
            for batch in microbatches:
                if pairing.enabled and (several or loss is not None):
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
        failed(error)
        raise
    return losses
