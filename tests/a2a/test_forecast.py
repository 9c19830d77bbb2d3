"""Calls whose room is a forecast, which the host checks after it has queued the pass."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, checkpoint

import overlap
from overlap.a2a.forecast import Forecast
from overlap.a2a.shared import SharedTransport
from overlap.runtime import function
from overlap.runtime.automatic import Choice
from overlap.schedulers import tracing
from tests import cases
from tests.cases import Case
from tests.ranks import new_runtime

EVEN = Case(tokens=(300, 200), hidden=128, intermediate=128, picks=((0, 2), (1, 3)))
#: Rank 0 gets twice the picks. Then it gets none, but rank 1 twice the rows.
HOT = replace(EVEN, picks=((0, 1),))
HOME, AWAY = replace(EVEN, picks=((0, 1), (2, 3))), replace(EVEN, picks=((2, -1),))


def test_a_peak_is_remembered_and_fades():
    forecast = Forecast()
    assert forecast.room(0, 100, 2) is None
    forecast.note(0, 600, [960, 240], 192)
    assert forecast.room(0, 1000, 2) == ([1824, 456], 320, 340) and forecast.room(1, 600, 2) is None
    for _ in range(200):
        forecast.note(0, 600, [480, 720], 96)
        assert forecast.room(0, 600, 2).holds([480, 720], 96)
    assert forecast.room(0, 1000, 2) == ([912, 1376], 160, 170)


def test_a_small_uneven_call_leaves_the_large_ones_their_room():
    forecast = Forecast()
    forecast.note(0, 4000, [2000] * 4, 1000)
    before = forecast.room(0, 4000, 2)
    forecast.note(0, 32, [64, 0, 0, 0], 24)
    assert forecast.room(0, 4000, 2) == before


def turns_of_a_group_that_repeats():
    """Only the first expert group's routing changes. Gives the order of the dense layers."""
    with new_runtime(device="cpu", transport="peer", ep_size=2, timeout=60) as runtime:
        case, order = replace(EVEN, tokens=(300,) * 4).on(runtime), []
        layer, first_group = cases.build(case, runtime), 0 in runtime.transport.health.peers

        def loss(number):
            routed = replace(case, picks=HOT.picks) if number == 1 and first_group else case
            x, ids, weights, _ = routed.inputs(runtime.rank)
            x.requires_grad_()
            for block in range(3):
                order.append(("forward", number, block))
                x.register_hook(lambda _, at=(number, block): order.append(("backward", *at)))
                x = x + layer.experts(x, ids, weights)
            return x.sum()

        with mock.patch.object(function, "_forward", wraps=function._forward) as forward:
            overlap.forward_backward(layer, loss, [0, 1, 2])
        assert forward.call_count == 9 + first_group
        return order


def test_a_repeated_call_takes_no_turns_in_a_pair(pools):
    orders = pools(4, "cpu").run(turns_of_a_group_that_repeats)
    assert orders == orders[:1] * 4


def traces_a_repeat(path):
    with new_runtime(device="cpu", transport="peer", timeout=60) as runtime:
        layer = cases.build(EVEN.on(runtime), runtime)
        cases.forward(EVEN.on(runtime), layer)
        with (
            mock.patch.object(function, "_forward", wraps=function._forward) as forward,
            overlap.trace(path, runtime),
        ):
            cases.forward(HOT.on(runtime), layer)
            assert (forward.call_count, len(tracing.current.calls)) == (2, 1)


def test_a_trace_counts_a_repeated_calls_picks_once(pools, tmp_path):
    pools(2, "cpu").run(traces_a_repeat, tmp_path / "trace.json")


def attempts(settings, order, change):
    """How often each call ran. Each must match, and send what a first call would."""
    with new_runtime(**settings, timeout=60) as runtime:
        layer, counts, sent = cases.build(replace(EVEN, **change).on(runtime), runtime), [], {}
        for case in order:
            case, before = replace(case, **change).on(runtime), runtime.counters.bytes_sent["node"]
            with mock.patch.object(function, "_forward", wraps=function._forward) as forward:
                cases.assert_matches(cases.forward(case, layer)(), case, runtime)
            moved = runtime.counters.bytes_sent["node"] - before
            assert sent.setdefault(case, moved) == moved
            counts.append(forward.call_count)
        return counts


@pytest.mark.parametrize("change", [{}, {"expert_dtype": "fp8", "dtype": torch.bfloat16}], ids=str)
@pytest.mark.parametrize(
    ("order", "want"),
    [
        ((EVEN, EVEN, HOT, HOT, EVEN), [1, 1, 2, 1, 1]),
        ((HOME, replace(HOME, tokens=(900, 600)), AWAY, AWAY), [1, 1, 2, 1]),
    ],
    ids=["picks", "rows"],
)
def test_all_ranks_repeat_a_call_that_outgrew_any(pools, device, order, want, change):
    settings = {"device": device, "transport": "peer"}
    assert pools(2, device).run(attempts, settings, order, change) == [want] * 2


def test_the_host_reads_the_counts_only_after_it_has_queued_the_experts(device):
    with new_runtime(device=device, mirror=2, transport="peer") as runtime:
        case, events = EVEN.on(runtime), []
        layer = cases.build(case, runtime)

        def noting(owner, name, event):
            method = getattr(owner, name)
            return mock.patch.object(owner, name, lambda *all: events.append(event) or method(*all))

        with (
            noting(SharedTransport, "_check_counts", "counts"),
            noting(function.ForwardPass, "allocate", "experts"),
        ):
            for _ in range(2):
                cases.forward(case, layer)
    assert events == ["counts", "experts", "experts", "counts"]


def recomputed(runtime):
    """The gradients of a first and a second call, recomputed with more room, and of a plain one."""
    case = EVEN.on(runtime)
    experts = cases.build(case, runtime).experts
    x, ids, weights, grad = (part.to(runtime.device) for part in case.inputs(0))
    leaves = [x.requires_grad_(), *experts.parameters()]
    first, second = (checkpoint(experts, x, ids, weights, use_reentrant=False) for _ in range(2))
    runtime.transport._forecast.note(0, 600, [1200, 1200], 600)
    return [torch.autograd.grad(y, leaves, grad) for y in (first, second, experts(x, ids, weights))]


def test_a_recomputation_may_get_another_forecast(device):
    with new_runtime(device=device, mirror=2, transport="peer") as runtime:
        first, second, plain = recomputed(runtime)
    torch.testing.assert_close([first, second], [plain] * 2, rtol=0, atol=0)


def test_but_not_other_chunks():
    with overlap.Runtime(device="cpu", mirror=2, transport="peer", chunks=2) as runtime:
        case = EVEN.on(runtime)
        experts, (x, ids, weights, _) = cases.build(case, runtime).experts, case.inputs(0)
        y = checkpoint(experts, x, ids, weights, use_reentrant=False)
        runtime.engine.automatic.choose = lambda *_: Choice((1, 3))
        with pytest.raises(CheckpointError):
            y.sum().backward()
