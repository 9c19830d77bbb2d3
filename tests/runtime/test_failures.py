"""Ranks that are late, absent or out of step."""

import contextlib
import gc
import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.distributed import Health
from overlap.errors import ConfigError, ExchangeError
from overlap.runtime.sharding import local
from tests.cases import Case, assert_matches, build, forward
from tests.ranks import new_runtime, shared_runtime

#: The number of ranks and the settings, for every way that a row can go.
WAYS = {
    "peer": (2, {"transport": "peer"}),
    "host": (2, {"transport": "host"}),
    "peer by copy engines": (2, {"transport": "peer", "mover": "copy_engines"}),
    "host by copy engines": (2, {"transport": "host", "mover": "copy_engines"}),
    "collective": (2, {"transport": "collective"}),
    "two hops": (4, {"transport": "peer", "ranks_per_node": 2}),
    "two hops by puts": (4, {"transport": "peer", "ranks_per_node": 2, "network": "kernels"}),
}


@pytest.fixture(params=WAYS)
def every_way(request, pools, device):
    size, settings = WAYS[request.param]
    if device == "cuda" and "network" in settings:
        pytest.skip("needs the loopback plugin: see tests/a2a/puts")
    return lambda function: pools(size, device).run(function, {"device": device, **settings})


def uses_network(settings):
    return settings["transport"] == "collective" or "ranks_per_node" in settings


def meet():
    dist.all_reduce(torch.zeros(1))


def warm_layer(runtime):
    case = Case(tokens=(8,) * runtime.world_size).on(runtime)
    layer = build(case, runtime)
    forward(case, layer)()
    runtime.check()
    meet()
    return case, layer


def slow_then_absent(settings):
    with new_runtime(**settings, timeout=3) as runtime:
        case, layer = warm_layer(runtime)
        before = runtime.counters.seconds_waited.get(1, 0)
        time.sleep(runtime.rank == 1)
        assert_matches(forward(case, layer)(), case, runtime)
        runtime.check()
        assert runtime.rank != 0 or runtime.counters.seconds_waited[1] > before + 0.5
        assert runtime.slowest_rank()[0] == 1

        message = r"^rank 1 did not come to the plan of layer 0 \(call 3\) .* timeout of 3 s$"
        if runtime.rank != 1:
            with pytest.raises(ExchangeError, match=message):
                forward(case, layer)
        meet()
        with pytest.raises(ExchangeError, match=message):
            forward(case, layer)


@pytest.mark.quick(every_way=["peer", "host by copy engines", "collective", "two hops by puts"])
def test_a_slow_rank_passes_and_an_absent_one_is_named(every_way):
    every_way(slow_then_absent)


def raises(settings):
    with contextlib.suppress(KeyError), new_runtime(**settings) as runtime:
        case, layer = warm_layer(runtime)
        if runtime.rank == 1:
            raise KeyError("label")
        with pytest.raises(ExchangeError, match=r"^rank 1 raised KeyError\('label'\)"):
            forward(case, layer)
    meet()


def test_one_ranks_exception_reaches_the_others(every_way):
    every_way(raises)


def absent_from_backward(settings):
    with new_runtime(**settings, timeout=3) as runtime:
        case, layer = warm_layer(runtime)
        optimizer = torch.optim.SGD(overlap.param_groups(layer), lr=1)
        before = [local(p).detach().clone() for p in layer.parameters()]
        x = case.inputs(runtime.rank)[0].to(runtime.device).requires_grad_()
        y = layer(x)
        if runtime.rank != 1:
            # A collective may raise at once. Shared memory only poisons the result.
            with contextlib.suppress(*[ExchangeError] * uses_network(settings)):
                y.sum().backward()
                assert x.grad.isnan().all()
            message = "rank 1 did not come to the backward dispatch of layer 0"
            for action in (optimizer.step, runtime.check, layer.state_dict, lambda: layer(x)):
                with pytest.raises(ExchangeError, match=message):
                    action()
        meet()
        assert all(map(torch.equal, before, map(local, layer.parameters())))


@pytest.mark.quick(every_way=["host", "peer by copy engines", "collective", "two hops"])
def test_a_failure_in_the_last_backward_leaves_the_weights(every_way):
    every_way(absent_from_backward)


def extra_evaluation(settings):
    with new_runtime(**settings, timeout=30) as runtime:
        case, layer = warm_layer(runtime)
        message = r"out of step: .*(with gradients.*without|without gradients.*with )"
        with pytest.raises(ExchangeError, match=message), torch.set_grad_enabled(runtime.rank != 1):
            forward(case, layer)
        meet()


def test_an_extra_evaluation_batch_is_an_error(every_way):
    every_way(extra_evaluation)


def crossed_backwards(settings):
    with new_runtime(**settings, timeout=30) as runtime:
        case, layer = warm_layer(runtime)
        backwards = [forward(case, layer) for _ in range(2)]
        with pytest.raises(ExchangeError, match=r"out of step: .*call [23].*call [23]"):
            backwards[runtime.rank == 1]()
            runtime.check()
        meet()


def test_backward_passes_in_different_orders_are_an_error(every_way):
    every_way(crossed_backwards)


def leaves_early(settings):
    """Over shared memory that is noticed at once, however long the timeout."""
    with new_runtime(**settings, timeout=20 if uses_network(settings) else 10**4) as runtime:
        case, layer = warm_layer(runtime)
        if runtime.rank != 1:
            with pytest.raises(ExchangeError, match="rank 1 closed its runtime"):
                forward(case, layer)
    runtime.close()
    with pytest.raises(overlap.OverlapError, match="is closed"):
        forward(case, layer)


def test_a_rank_that_has_left_is_named(every_way):
    every_way(leaves_early)


def fails_during_set_up():
    with new_runtime(device="cpu", timeout=10**4) as runtime:
        if runtime.rank == 1:
            time.sleep(0.3)  # so that the other has begun to wait
            runtime.engine.group.health.fail("the reason")
        with pytest.raises(ExchangeError, match="the reason"):
            runtime.engine.group.gather(None, "grow its buffers")
        meet()


def test_a_failure_ends_a_wait_between_the_hosts(pools):
    pools(2, "cpu").run(fails_during_set_up)


def leaver_is_found():
    with new_runtime(device="cpu") as runtime:
        health = runtime.engine.group.health
        health.begin("the exchange that both made")
        meet()
        if runtime.rank == 1:
            runtime.close()
        meet()
        health.look_for_leavers("the exchange that both made")
        assert health.failure is None
        if runtime.rank == 0:
            health.begin("the next")
            health.look_for_leavers("the next")
            assert health.failure == "rank 1 closed its runtime before the next"


def test_a_wait_in_nccl_can_ask_who_has_left(pools):
    pools(2, "cpu").run(leaver_is_found)


def disagree():
    with pytest.raises(ConfigError, match="disagree on chunks: 2 on rank 0, 3 on rank 1"):
        new_runtime(device="cpu", chunks=2 + dist.get_rank())
    with pytest.raises(ConfigError, match=r"disagree on .*hidden_size: 8 on rank 0, 9 on rank 1"):
        overlap.MoE(8 + dist.get_rank(), 8, 4, 2, shared_runtime(device="cpu"))


def test_different_settings_are_an_error_at_start_up(pools):
    pools(2, "cpu").run(disagree)


def test_a_closed_mirror_leaves_no_file_and_no_thread(device):
    def run():
        with new_runtime(device=device, mirror=2) as runtime:
            case = Case().on(runtime)
            forward(case, build(case, runtime))()

    def in_use():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    run()
    before = in_use()
    for _ in range(10):
        run()
    assert all(now <= then for now, then in zip(in_use(), before, strict=True))


def fifty_runtimes(settings):
    def run():
        with new_runtime(**settings) as runtime:
            warm_layer(runtime)

    def in_use():
        gc.collect()
        meet()  # rank 0 holds the other end of every rank's connections to the store
        mappings = Path("/proc/self/maps").read_text().count("memfd:overlap")
        places = ("/proc/self/fd", "/proc/self/task", "/dev/shm")
        return mappings, *(len(os.listdir(place)) for place in places)

    run()
    before = in_use()
    for _ in range(50):
        run()
    for _ in range(5):  # the store takes a moment to see them close
        growth = [now - then for now, then in zip(in_use(), before, strict=True)]
    assert max(growth) < 10, f"a leak adds 50: {growth}"


@pytest.mark.parametrize(
    ("size", "settings"),
    [WAYS["host"], pytest.param(*WAYS["two hops"], marks=pytest.mark.slow)],
    ids=["1", "2"],
)
def test_closed_runtimes_leave_nothing_behind(pools, device, size, settings):
    pools(size, device).run(fifty_runtimes, {"device": device, **settings})


def test_a_failure_that_nobody_asks_for_is_logged(caplog, monkeypatch):
    monkeypatch.setattr("overlap.distributed.health._UNHEARD_SECONDS", 0.01)
    health = Health(torch.device("cpu"), 1)
    health.fail("the reason")
    deadline = time.monotonic() + 30
    while not caplog.text and time.monotonic() < deadline:
        time.sleep(0.01)
    assert "rank 0 cannot go on: the reason" in caplog.text
