"""Ranks that are late, absent or out of step."""

import gc
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.errors import ConfigError, ExchangeError
from overlap.moe.sharding import local
from tests.cases import Case, assert_matches, build, forward

SHARED = pytest.mark.parametrize("transport", ["peer", "host"])


def meet():
    dist.all_reduce(torch.zeros(1))


def warm_layer(runtime):
    case = Case().on(runtime)
    layer = build(case, runtime)
    forward(case, layer)()
    runtime.check()
    meet()
    return case, layer


def slow_then_absent(settings):
    with overlap.Runtime(**settings, timeout=3) as runtime:
        case, layer = warm_layer(runtime)
        time.sleep(runtime.rank)
        assert_matches(forward(case, layer)(), case, runtime)
        if runtime.rank == 0:
            message = r"rank 1 did not come to the plan of layer 0 \(call 3\) .* timeout of 3 s"
            with pytest.raises(ExchangeError, match=message):
                forward(case, layer)
        meet()
        with pytest.raises(ExchangeError, match="rank 1 did not come"):
            forward(case, layer)


@SHARED
def test_a_slow_rank_passes_and_an_absent_one_is_named(pools, device, transport):
    pools(2, device).run(slow_then_absent, {"device": device, "transport": transport})


def absent_from_a_collective(settings):
    with overlap.Runtime(**settings, timeout=5) as runtime:
        case, layer = warm_layer(runtime)
        backward = forward(case, layer)
        if runtime.rank == 0:
            with pytest.raises(
                ExchangeError, match=r"backward dispatch of layer 0 .*timeout.* 5 s"
            ):
                backward()
                runtime.check()
        meet()


def test_a_collective_that_a_rank_stays_away_from_ends_in_an_error(pools, device):
    pools(2, device).run(absent_from_a_collective, {"device": device, "transport": "collective"})


def absent_from_backward(settings):
    with overlap.Runtime(**settings, timeout=3) as runtime:
        case, layer = warm_layer(runtime)
        optimizer = torch.optim.SGD(overlap.param_groups(layer), lr=1)
        before = [local(p).detach().clone() for p in layer.parameters()]
        x = case.inputs(runtime.rank)[0].to(runtime.device).requires_grad_()
        y = layer(x)
        if runtime.rank == 0:
            y.sum().backward()
            assert x.grad.isnan().all()
            message = "rank 1 did not come to the backward dispatch of layer 0"
            for action in (optimizer.step, runtime.check, layer.state_dict, lambda: layer(x)):
                with pytest.raises(ExchangeError, match=message):
                    action()
        meet()
        assert all(map(torch.equal, before, map(local, layer.parameters())))


@SHARED
def test_a_failure_in_the_last_backward_leaves_the_weights(pools, device, transport):
    pools(2, device).run(absent_from_backward, {"device": device, "transport": transport})


def extra_evaluation(settings):
    with overlap.Runtime(**settings, timeout=30) as runtime:
        case, layer = warm_layer(runtime)
        message = r"out of step: .*(with gradients.*without|without gradients.*with )"
        with pytest.raises(ExchangeError, match=message), torch.set_grad_enabled(runtime.rank == 0):
            forward(case, layer)
        meet()


def test_an_extra_evaluation_batch_is_an_error(on_ranks):
    on_ranks(2, extra_evaluation)


def crossed_backwards(settings):
    with overlap.Runtime(**settings, timeout=30) as runtime:
        case, layer = warm_layer(runtime)
        backwards = [forward(case, layer) for _ in range(2)]
        with pytest.raises(ExchangeError, match=r"out of step: .*call [23].*call [23]"):
            backwards[runtime.rank]()
            runtime.check()
        meet()


def test_backward_passes_in_different_orders_are_an_error(on_ranks):
    on_ranks(2, crossed_backwards)


def leaves_early(settings):
    with overlap.Runtime(**settings) as runtime:
        case, layer = warm_layer(runtime)
        if runtime.rank == 0:
            with pytest.raises(ExchangeError, match="rank 1 closed its runtime"):
                forward(case, layer)
    runtime.close()
    with pytest.raises(overlap.OverlapError, match="is closed"):
        forward(case, layer)


@SHARED
def test_a_rank_that_has_left_is_noticed_at_once(pools, device, transport):
    pools(2, device).run(leaves_early, {"device": device, "transport": transport})


def disagree():
    with pytest.raises(ConfigError, match="disagree on chunks: 2 on rank 0, 3 on rank 1"):
        overlap.Runtime(device="cpu", chunks=2 + dist.get_rank())


def test_different_settings_are_an_error_at_start_up(pools):
    pools(2, "cpu").run(disagree)


def test_closed_runtimes_leave_nothing_behind(device):
    def run():
        with overlap.Runtime(device=device, mirror=2) as runtime:
            case = Case().on(runtime)
            forward(case, build(case, runtime))()

    def in_use():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    run()
    gc.collect()
    before = in_use()
    for _ in range(10):
        run()
    gc.collect()
    assert all(now <= then for now, then in zip(in_use(), before, strict=True))
