"""The schedules. Each is checked once, when it is first made."""

import functools
from dataclasses import replace

from overlap.schedulers.checker import check
from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.sm_partition import Lane


@functools.cache
def serial(*, shared: bool = False, weight_grads: bool = False) -> Schedule:
    """One chunk, and nothing at the same time as anything else."""
    steps = [
        Step(Lane.COMM, Phase.DISPATCH, 0),
        Step(Lane.COMPUTE, Phase.EXPERTS, 0, after=(0,)),
        Step(Lane.COMM, Phase.COMBINE, 0, after=(1,)),
    ]
    if weight_grads:
        steps.append(Step(Lane.COMPUTE, Phase.WEIGHT_GRADS, None, after=(2,)))
    if shared:
        steps.append(Step(Lane.COMPUTE, Phase.SHARED_EXPERT, None, after=(2,)))
    return check(tuple(steps))


@functools.cache
def chunked(chunks: int, *, shared: bool = False, weight_grads: bool = False) -> Schedule:
    """Each chunk's experts run while the other chunks are on the link.

    All dispatches go first. On a slow link that keeps it busy from start to end, and it lets the
    weight gradients, which need every chunk, start as early as they can.
    """
    steps: list[Step] = []
    computed = []
    for chunk in range(chunks):
        dispatch = len(steps)
        steps.append(Step(Lane.COMM, Phase.DISPATCH, chunk))
        if shared and chunk == 0:
            steps.append(Step(Lane.COMPUTE, Phase.SHARED_EXPERT, None))
        computed.append(len(steps))
        steps.append(Step(Lane.COMPUTE, Phase.EXPERTS, chunk, after=(dispatch,)))
    steps += [Step(Lane.COMM, Phase.COMBINE, c, after=(at,)) for c, at in enumerate(computed)]
    if weight_grads:
        steps.append(Step(Lane.COMPUTE, Phase.WEIGHT_GRADS, None))
    return check(tuple(steps))


#: The turn in which each phase is issued, forward and backward. The dense layers come in turn 0,
#: and so does a forward pass's plan: the host waits for it a turn later, when the GPU has work.
_TURNS = {
    Phase.DISPATCH: (1, 0),
    Phase.SHARED_EXPERT: (1, 1),
    Phase.EXPERTS: (2, 1),
    Phase.COMBINE: (2, 2),
    Phase.WEIGHT_GRADS: (2, 2),
}


def _reorder(steps: list[Step], order: list[int]) -> Schedule:
    moved = {old: new for new, old in enumerate(order)}
    return tuple(
        replace(steps[old], after=tuple(moved[other] for other in steps[old].after))
        for old in order
    )


@functools.cache
def side(
    chunks: int, *, backward: bool, shared: bool = False, weight_grads: bool = False
) -> Schedule:
    """The steps of `chunked`, in the turns that they take beside a pass of the other kind."""
    steps = [
        replace(step, backward=backward, turn=_TURNS[step.phase][backward])
        for step in chunked(chunks, shared=shared, weight_grads=weight_grads)
    ]
    return check(_reorder(steps, sorted(range(len(steps)), key=lambda at: steps[at].turn)))


@functools.cache
def pair(chunks: int, *, shared: bool = False) -> Schedule:
    """What two sides come to for one block, when the backward has the first turn."""
    steps: list[Step] = []
    for backward in (True, False):
        dense = len(steps)
        steps.append(Step(Lane.COMPUTE, Phase.DENSE, None, backward=backward))
        for step in side(chunks, backward=backward, shared=shared, weight_grads=backward):
            after = tuple(dense + 1 + other for other in step.after)
            steps.append(replace(step, after=after or (dense,)))
    return check(_reorder(steps, sorted(range(len(steps)), key=lambda at: steps[at].turn)))


@functools.cache
def transfer(phase: Phase) -> Schedule:
    """A dispatch or a combine alone, with the part of it that the compute lane does."""
    if phase is Phase.DISPATCH:
        return serial()[:2]
    return (Step(Lane.COMPUTE, Phase.EXPERTS, 0), Step(Lane.COMM, Phase.COMBINE, 0, after=(0,)))
