"""The schedules. Each is checked once, when it is first made."""

import functools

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
def pipeline(chunks: int, *, shared: bool = False, weight_grads: bool = False) -> Schedule:
    """Each chunk's experts run while the other chunks are on the link.

        comm:     D0 D1 D2 D3 C0 C1 C2 C3
        compute:  S  E0 E1 E2 E3 W  W  W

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


@functools.cache
def transfer(phase: Phase) -> Schedule:
    """A dispatch or a combine alone, with the part of it that the compute lane does."""
    if phase is Phase.DISPATCH:
        return serial()[:2]
    return (Step(Lane.COMPUTE, Phase.EXPERTS, 0), Step(Lane.COMM, Phase.COMBINE, 0, after=(0,)))
