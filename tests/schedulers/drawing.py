"""A schedule as the docs draw it, with every step equally long."""

from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.sm_partition import Lane

_LETTERS = {
    Phase.DENSE: "A",
    Phase.SHARED_EXPERT: "S",
    Phase.DISPATCH: "D",
    Phase.EXPERTS: "E",
    Phase.COMBINE: "C",
    Phase.WEIGHT_GRADS: "W",
    Phase.COPY_WEIGHTS: "L",
    Phase.COPY_GRADS: "G",
}


def _label(step: Step) -> str:
    label = _LETTERS[step.phase] + ("" if step.chunk is None else str(step.chunk))
    return label.lower() if step.backward else label


def draw(schedule: Schedule) -> str:
    """A line for each lane. A step over all chunks is as long as one step of each."""
    chunks = 1 + max(step.chunk or 0 for step in schedule)
    rows: dict[Lane, list[str]] = {lane: [] for lane in Lane}
    ends: list[int] = []
    for step in schedule:
        row = rows[step.lane]
        row += [".  "] * (max((ends[other] for other in step.after), default=0) - len(row))
        if step.phase not in _LETTERS:  # it is the host's, or is drawn as a part of the dispatch
            ends.append(0)
            continue
        if step.chunk is None and step.phase in (Phase.DENSE, Phase.WEIGHT_GRADS):
            row += [_label(step) + "--", *["---"] * (chunks - 1)]
            row[-1] = row[-1][:-1] + " "
        else:
            row.append(f"{_label(step):3}")
        ends.append(len(row))
    return "\n".join(f"{lane.value + ':':9}{''.join(row)}".rstrip() for lane, row in rows.items())
