"""Proves a schedule free of deadlock and of races on its buffers."""

from overlap.errors import ConfigError
from overlap.schedulers.schedule import Phase, Schedule, Step

#: Its name, whether it is a backward pass's, and its chunk or its projection.
Buffer = tuple[str, bool, int | None]

_IN_CHUNKS = (Phase.DISPATCH, Phase.RECEIVE, Phase.EXPERTS, Phase.COMBINE)
#: What can be queued before the host knows the counts, and again if the rows did not fit.
_EARLY = (Phase.DENSE, Phase.DISPATCH, Phase.COPY_WEIGHTS, Phase.SHARED_EXPERT)


def _reads(step: Step, chunks: int) -> set[Buffer]:
    if step.phase is Phase.WEIGHT_GRADS:
        return {(name, step.backward, c) for name in ("rows", "results") for c in range(chunks)}
    if step.phase is Phase.COPY_GRADS:
        return {("weight gradients", step.backward, step.projection)}
    names = {Phase.RECEIVE: "sent rows", Phase.EXPERTS: "rows", Phase.COMBINE: "results"}
    name = names.get(step.phase)
    return set() if name is None else {(name, step.backward, step.chunk)}


def _writes(step: Step) -> set[Buffer]:
    if step.phase is Phase.EXPERTS:
        # All chunks use the same scratch memory.
        return {("results", step.backward, step.chunk), ("scratch", step.backward, None)}
    if step.phase is Phase.WEIGHT_GRADS:
        return {("weight gradients", step.backward, step.projection)}
    name = {Phase.DISPATCH: "sent rows", Phase.RECEIVE: "rows"}.get(step.phase)
    return set() if name is None else {(name, step.backward, step.chunk)}


def check(schedule: Schedule) -> Schedule:
    """Return `schedule`, or raise with what is wrong with it.

    A step may wait only for steps that are issued before it, and each phase takes its chunks in
    order, as the ranks' signals do. So every rank can run the steps one by one: there is no
    deadlock. Each buffer must be written before it is read, and steps that share one are ordered.
    The two passes of a pair have signals and buffers of their own.
    """
    chunks = 1 + max(step.chunk or 0 for step in schedule)
    for backward in {step.backward for step in schedule}:
        for phase in _IN_CHUNKS:
            order = [s.chunk for s in schedule if (s.phase, s.backward) == (phase, backward)]
            if order != list(range(chunks)):
                raise ConfigError(
                    f"the {phase.value} steps take chunks {order}, not 0 to {chunks - 1}"
                )
        _check_allocation([step for step in schedule if step.backward == backward])
    _check_races(schedule, chunks)
    return schedule


def _check_allocation(steps: list[Step]) -> None:
    allocated = False
    for step in steps:
        allocated |= step.phase is Phase.ALLOCATE
        if not allocated and step.phase not in _EARLY:
            raise ConfigError(f"{step} is issued before its tensors are allocated")
        if allocated and step.phase is Phase.DISPATCH:
            raise ConfigError(f"{step} is issued too late to be sent again")
        if allocated and step.phase is Phase.COPY_WEIGHTS:
            raise ConfigError(f"the {step} are issued after experts that may wait for them")


def _check_races(schedule: Schedule, chunks: int) -> None:
    finished_before: list[set[int]] = []
    writer: dict[Buffer, int] = {}
    for position, step in enumerate(schedule):
        if any(not 0 <= other < position for other in step.after):
            raise ConfigError(f"deadlock: {step} waits for a step that is not issued before it")
        same_lane = [other for other in range(position) if schedule[other].lane is step.lane]
        direct = {*step.after, *same_lane[-1:]}
        finished = direct.union(*(finished_before[other] for other in direct))
        finished_before.append(finished)

        for buffer in sorted(_reads(step, chunks), key=str):
            if writer.get(buffer) not in finished:
                raise ConfigError(f"{step} may read the {buffer[0]} before they are written")
        for buffer in _writes(step):
            if buffer in writer and writer[buffer] not in finished:
                user = schedule[writer[buffer]]
                raise ConfigError(f"{step} may reuse the {buffer[0]} while {user} still runs")
            writer[buffer] = position
