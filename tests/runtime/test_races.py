"""Every schedule on every transport, under the race detector."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a.puts.mirror import MirrorPort
from overlap.a2a.signals import Signals
from overlap.schedulers import Program, costs
from tests.integrations.loops import batches, make
from tests.races import Detector
from tests.ranks import new_runtime, shared_runtime


def races(settings, reentrant=None):
    return races_on(shared_runtime(**settings, device="cpu", chunks=2), reentrant)


def races_on(runtime, reentrant=None, fault=None):
    """Three micro-batches have a pass of each kind alone, and pairs, and the second waits for its
    counts. Then a dispatch by itself."""
    model, detector = make(runtime, reentrant, layers=2), Detector()
    data = batches(runtime, (6, 45, 7))
    with detector.watching(runtime), fault or nullcontext():
        overlap.forward_backward(model, lambda x: model(x).square().mean(), data)
        x = data[0].requires_grad_()
        got = runtime.dispatch(x, torch.tensor([[0, 3]] * len(x)), x[:, :2], num_experts=4)
        runtime.combine(got.x * 2, got).sum().backward()
    return sorted(set(detector.races))


@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize(
    ("schedule", "reentrant"), [("paired", None), ("paired", False), ("serial", None)]
)
def test_a_mirror(transport, schedule, reentrant):
    assert races({"mirror": 2, "transport": transport, "schedule": schedule}, reentrant) == []


@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize("mover", ["sms", "copy_engines"])
@pytest.mark.parametrize("one_turn", [False, True])
def test_each_mover_in_each_order_of_a_pair(transport, mover, one_turn):
    with mock.patch.object(costs, "one_turn", return_value=one_turn):
        assert races({"mirror": 2, "transport": transport, "mover": mover}) == []


@pytest.mark.parametrize("transport", ["peer", "host"])
def test_copy_engines_on_a_budget_of_none(transport):
    assert (
        races({"mirror": 2, "transport": transport, "mover": "copy_engines", "comm_sms": 0}) == []
    )


def test_rows_in_fp8():
    assert races({"mirror": 2, "dispatch_dtype": "fp8"}) == []


@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.quick(transport="host")
def test_a_fixed_capacity(transport):
    assert races({"mirror": 2, "transport": transport, "capacity_factor": 1.5}) == []


def test_a_collective(pools):
    assert pools(2, "cpu").run(races, {"transport": "collective"}) == [[]] * 2


@pytest.mark.parametrize("transport", ["peer", "host", "collective"])
@pytest.mark.quick(transport="peer")
def test_two_hops(pools, transport):
    assert pools(4, "cpu").run(races, {"transport": transport, "ranks_per_node": 2}) == [[]] * 4


@pytest.mark.parametrize(
    "more",
    [{}, {"transport": "host"}, {"capacity_factor": 4}, {"schedule": "serial"}],
    ids=str,
)
@pytest.mark.parametrize("one_turn", [False, True])
@pytest.mark.quick(more={}, one_turn=False)
def test_a_mirror_of_two_nodes(more, one_turn):
    with mock.patch.object(costs, "one_turn", return_value=one_turn):
        assert races({"mirror": 4, "ranks_per_node": 2, **more}) == []


def test_the_detector_sees_a_missing_wait_for_another_node():
    with new_runtime(device="cpu", mirror=4, ranks_per_node=2, chunks=2) as runtime:
        found = races_on(runtime, fault=mock.patch.object(MirrorPort, "wait"))
    assert any("inward against outward" in race for race in found)


@pytest.mark.parametrize(
    ("owner", "name", "symptom"),
    [
        (Program, "_follow_caller", "send against caller"),
        (Program, "_join", "freed while"),
        (Signals, "wait", "receive against send"),
    ],
)
def test_the_detector_sees_a_missing_wait(owner, name, symptom):
    fault = mock.patch.object(owner, name)
    with new_runtime(device="cpu", mirror=2, chunks=2) as runtime:
        assert any(symptom in race for race in races_on(runtime, fault=fault))
