"""The schedules. Each is checked once, when it is first made."""

import functools
from dataclasses import replace

from overlap.schedulers.checker import check
from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.sm_partition import Lane


def _weight_grads(at: int, copies: bool) -> list[Step]:
    """The steps for position `at` on. The copies' first gradients return under the second ones."""
    if not copies:
        return [Step(Lane.COMPUTE, Phase.WEIGHT_GRADS, None)]
    steps: list[Step] = []
    for projection in (0, 1):
        made = (at + len(steps),)
        steps.append(Step(Lane.COMPUTE, Phase.WEIGHT_GRADS, None, projection=projection))
        steps.append(Step(Lane.COMM, Phase.COPY_GRADS, None, made, projection=projection))
    return steps


@functools.cache
def serial(*, shared: bool = False, weight_grads: bool = False, copies: bool = False) -> Schedule:
    """One chunk, and nothing at the same time as anything else."""
    steps = list(chunked(1, copies=copies))
    last = len(steps) - 1
    if copies:
        steps[last - 1] = replace(steps[last - 1], after=(1, *steps[last - 1].after))
    for step in _weight_grads(len(steps), copies) if weight_grads else ():
        steps.append(replace(step, after=(len(steps) - 1,)))
        last = len(steps) - 1 if step.lane is Lane.COMM else last
    if shared:
        steps.append(Step(Lane.COMPUTE, Phase.SHARED_EXPERT, None, after=(last,)))
    return check(tuple(steps))


@functools.cache
def chunked(
    chunks: int, *, shared: bool = False, weight_grads: bool = False, copies: bool = False
) -> Schedule:
    """Each chunk's experts run while the other chunks are on the link.

    All dispatches go first. On a slow link that keeps it busy from start to end, and it lets the
    weight gradients, which need every chunk, start as early as they can. It also gives the GPU work
    for the time in which the host reads the counts.

    The `copies`' weights follow the first dispatch. The first chunk's experts wait for them inside
    their step, when they have done the rank's own.
    """
    steps = [Step(Lane.COMM, Phase.DISPATCH, chunk) for chunk in range(chunks)]
    if copies:
        steps.insert(1, Step(Lane.COMM, Phase.COPY_WEIGHTS, None))
    sent = [at for at, step in enumerate(steps) if step.phase is Phase.DISPATCH]
    if shared:
        steps.append(Step(Lane.COMPUTE, Phase.SHARED_EXPERT, None))
    steps.append(Step(Lane.COMM, Phase.ALLOCATE, None))
    computed = []
    for chunk in range(chunks):
        steps.append(Step(Lane.COMM, Phase.RECEIVE, chunk))
        steps.append(Step(Lane.COMPUTE, Phase.EXPERTS, chunk, after=(sent[chunk], len(steps) - 1)))
        computed.append(len(steps) - 1)
    steps += [Step(Lane.COMM, Phase.COMBINE, c, after=(at,)) for c, at in enumerate(computed)]
    if weight_grads:
        steps += _weight_grads(len(steps), copies)
    return check(tuple(steps))


#: The turn in which each phase is issued, forward and backward. The dense layers come in turn 0,
#: and so does the counting of a forward pass's picks.
_TURNS = {
    Phase.DISPATCH: (1, 0),
    Phase.COPY_WEIGHTS: (1, 0),
    Phase.SHARED_EXPERT: (1, 1),
    Phase.ALLOCATE: (1, 0),
    Phase.RECEIVE: (1, 0),
    Phase.EXPERTS: (2, 1),
    Phase.COMBINE: (2, 2),
    Phase.WEIGHT_GRADS: (2, 2),
    Phase.COPY_GRADS: (2, 2),
}


def _select(steps: Schedule, order: list[int]) -> Schedule:
    """Some of the steps, in another order, without their waits for those that are left out."""
    moved = {old: new for new, old in enumerate(order)}
    return tuple(
        replace(steps[old], after=tuple(moved[at] for at in steps[old].after if at in moved))
        for old in order
    )


@functools.cache
def pair(
    chunks: int,
    *,
    shared: bool = False,
    weight_grads: bool = True,
    one_turn: bool = False,
    copies: bool = False,
) -> Schedule:
    """One block of a backward pass, which has the first turn, and of a forward pass.

    In DeepSeek-V3's order each transfer runs under one phase of the other side. Where the experts
    are short, that leaves the link waiting for the dense layers, and the GPU for the host's many
    turns. With `one_turn` each pass is queued whole, and runs beside the other side's dense layers.
    """
    steps: list[Step] = []
    for backward in (True, False):
        dense = len(steps)
        steps.append(Step(Lane.COMPUTE, Phase.DENSE, None, backward=backward))
        grads = backward and weight_grads
        for step in chunked(chunks, shared=shared, weight_grads=grads, copies=copies):
            after = tuple(dense + 1 + other for other in step.after) or (dense,)
            turn = 0 if one_turn else _TURNS[step.phase][backward]
            steps.append(replace(step, after=after, backward=backward, turn=turn))
    return check(_select(tuple(steps), sorted(range(len(steps)), key=lambda at: steps[at].turn)))


@functools.cache
def side(
    chunks: int,
    *,
    backward: bool,
    shared: bool = False,
    weight_grads: bool = False,
    one_turn: bool = False,
    copies: bool = False,
) -> Schedule:
    """One micro-batch's steps of the `pair`. The model queues the dense layers itself.

    The two sides share no buffer, so it does no harm if the other has more chunks or fewer.
    """
    weight_grads |= not backward
    both = pair(chunks, shared=shared, weight_grads=weight_grads, one_turn=one_turn, copies=copies)
    ours = [at for at, step in enumerate(both) if step.backward == backward]
    return _select(both, [at for at in ours if both[at].phase is not Phase.DENSE])
