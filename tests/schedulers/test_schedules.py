from dataclasses import replace
from pathlib import Path

import pytest
import torch

from overlap.errors import ConfigError
from overlap.schedulers import Phase, Step, check, chunked, draw, execute, pair, serial
from overlap.sm_partition import Lane, Lanes


def issued(schedule):
    calls = []
    work = {
        phase: lambda *chunk, p=phase: calls.append(p.name[0] + "".join(map(str, chunk)))
        for phase in Phase
    }
    execute(schedule, Lanes.inline(torch.device("cpu")), work)
    return " ".join(calls)


def changed(schedule, position, **fields):
    return (*schedule[:position], replace(schedule[position], **fields), *schedule[position + 1 :])


def test_the_order_of_issue():
    assert issued(serial(weight_grads=True)) == "D0 E0 C0 W"
    assert issued(chunked(3)) == "D0 E0 D1 E1 D2 E2 C0 C1 C2"


def test_the_weight_gradients_wait_for_combines_only_when_serial():
    assert serial(weight_grads=True)[-1].after == (2,)
    assert chunked(4, weight_grads=True)[-1] == Step(Lane.COMPUTE, Phase.WEIGHT_GRADS, None)


def test_every_dependency_of_the_chunks_is_needed():
    schedule = chunked(4, weight_grads=True)
    waiting = [position for position, step in enumerate(schedule) if step.after]
    assert len(waiting) == 8
    for position in waiting:
        with pytest.raises(ConfigError, match="before they are written"):
            check(changed(schedule, position, after=()))


@pytest.mark.parametrize(
    ("position", "fields", "message"),
    [
        (0, {"after": (1,)}, "deadlock: dispatch 0"),
        (0, {"chunk": 1}, "dispatch steps take chunks"),
        (3, {"lane": Lane.COMM}, "experts 1 may reuse the scratch while experts 0"),
    ],
)
def test_the_checker_finds_faults(position, fields, message):
    with pytest.raises(ConfigError, match=message):
        check(changed(chunked(2), position, **fields))


@pytest.mark.parametrize("chunks", [1, 2, 5])
@pytest.mark.parametrize("shared", [False, True])
def test_a_pair_has_deepseeks_order(chunks, shared):
    def order(lane):
        steps = (s for s in pair(chunks, shared=shared) if s.lane is lane and not s.chunk)
        return [str(s).removesuffix(" 0") for s in steps if s.phase is not Phase.SHARED_EXPERT]

    assert order(Lane.COMM) == ["backward dispatch", "dispatch", "backward combine", "combine"]
    assert order(Lane.COMPUTE)[2:] == ["backward experts", "backward weight gradients", "experts"]


def test_the_checker_finds_two_passes_in_one_box():
    steps = [replace(step, after=()) for step in pair(2)]
    early = next(step for step in steps if str(step) == "dispatch 0")
    steps.remove(early)
    steps.insert(3, early)
    with pytest.raises(ConfigError, match="deadlock: dispatch 0 needs the inbox"):
        check(tuple(steps))


@pytest.mark.parametrize(
    "schedule", [serial(weight_grads=True), chunked(4, weight_grads=True), pair(2)]
)
def test_the_docs_draw_each_schedule(schedule):
    assert draw(schedule) in (Path(__file__).parents[2] / "docs/schedules.md").read_text()
