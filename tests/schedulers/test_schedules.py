from dataclasses import replace

import pytest
import torch

from overlap.errors import ConfigError
from overlap.schedulers import Phase, Step, check, chunked, execute, serial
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
