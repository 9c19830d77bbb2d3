from dataclasses import replace
from pathlib import Path

import pytest
import torch

from overlap.errors import ConfigError
from overlap.schedulers import (
    Interleaver,
    Phase,
    Program,
    Step,
    check,
    chunked,
    pair,
    serial,
    side,
)
from overlap.sm_partition import Lane, Lanes
from tests.schedulers.drawing import draw


def issued(schedule):
    calls, lanes = [], Lanes.inline(torch.device("cpu"))

    def lower(plan, step):
        plan.call(
            lanes.comm, calls.append, f"{step.phase.name[0]}{step.chunk}".removesuffix("None")
        )

    program = Program(schedule, lanes, lower, reads_counts=True)
    program.run(None, lambda _: calls.append("|"), Interleaver())
    return " ".join(calls)


def changed(schedule, position, **fields):
    return (*schedule[:position], replace(schedule[position], **fields), *schedule[position + 1 :])


def test_the_order_of_issue():
    assert issued(serial(weight_grads=True)) == "D0 | R0 E0 C0 W"
    assert issued(chunked(3)) == "D0 D1 D2 | R0 E0 R1 E1 R2 E2 C0 C1 C2"


def test_the_weight_gradients_wait_for_combines_only_when_serial():
    assert serial(weight_grads=True)[-1].after == (4,)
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
        (6, {"lane": Lane.COMM}, "experts 1 may reuse the scratch while experts 0"),
        (2, {"phase": Phase.DENSE}, "receive 0 is issued before its tensors are allocated"),
    ],
)
def test_the_checker_finds_faults(position, fields, message):
    with pytest.raises(ConfigError, match=message):
        check(changed(chunked(2), position, **fields))


@pytest.mark.parametrize("chunks", [1, 2, 5])
@pytest.mark.parametrize("shared", [False, True])
def test_a_pair_has_deepseeks_order(chunks, shared):
    left_out = (Phase.SHARED_EXPERT, Phase.ALLOCATE, Phase.RECEIVE)

    def order(lane):
        steps = (s for s in pair(chunks, shared=shared) if s.lane is lane and not s.chunk)
        return [str(s).removesuffix(" 0") for s in steps if s.phase not in left_out]

    assert order(Lane.COMM) == ["backward dispatch", "dispatch", "backward combine", "combine"]
    assert order(Lane.COMPUTE)[2:] == ["backward experts", "backward weight gradients", "experts"]


def test_the_copies_traffic_has_its_place():
    schedule = chunked(2, weight_grads=True, copies=True)
    assert draw(schedule) in (Path(__file__).parents[2] / "docs/spare_experts.md").read_text()
    with pytest.raises(ConfigError, match="copies of down may read the weight gradients before"):
        check(changed(schedule, len(schedule) - 1, after=()))
    with pytest.raises(ConfigError, match="weights to the copies are issued after experts"):
        check((*schedule, schedule[1]))


def test_the_checker_finds_a_dispatch_that_could_not_be_repeated():
    first, second, allocate, *rest = (replace(step, after=()) for step in chunked(2))
    with pytest.raises(ConfigError, match="dispatch 1 is issued too late"):
        check((first, allocate, second, *rest))


def test_the_sides_are_the_pairs_own_steps():
    sides = side(3, backward=True, weight_grads=True) + side(3, backward=False)
    steps = [step for step in pair(3) if step.phase is not Phase.DENSE]
    assert list(map(str, sorted(sides, key=lambda step: step.turn))) == list(map(str, steps))


@pytest.mark.parametrize(
    "schedule", [serial(weight_grads=True), chunked(4, weight_grads=True), pair(2)]
)
def test_the_docs_draw_each_schedule(schedule):
    assert draw(schedule) in (Path(__file__).parents[2] / "docs/schedules.md").read_text()
