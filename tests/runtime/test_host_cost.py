"""What a step asks of the host, counted with no GPU."""

import random
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import overlap
from overlap.cuda import Cache
from overlap.cuda.compiler import PACKAGE
from tests.driver_stub import stubbed_driver

PEER, HOST = ({"mirror": 8, "transport": link} for link in ("peer", "host"))


@pytest.fixture
def stub():
    with stubbed_driver() as stub:
        yield stub


def step_of(runtime, tokens=64, router=False, layer=None):
    layer = layer or overlap.MoE(256, 128, 32, 4, runtime, dtype=torch.bfloat16)
    x = torch.zeros(tokens, 256, dtype=torch.bfloat16, requires_grad=True)
    ids, weights = torch.zeros(tokens, 4).long(), torch.zeros(tokens, 4, requires_grad=True)
    leaves, grad = [x, *layer.experts.parameters()], x.detach()
    return lambda: torch.autograd.grad(
        layer(x) if router else layer.experts(x, ids, weights), leaves, grad
    )


def python_calls(step):
    """Of our own functions. Python 3.11 would also count each list comprehension."""
    calls = Counter()

    def count(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(PACKAGE)):
            calls[code.co_qualname] += code.co_name != "<listcomp>"

    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("settings", "router", "launches", "driver_calls", "most_python_calls"),
    [
        ({}, False, 10, 13, 180),
        ({}, True, 12, 17, 220),
        (PEER, False, 20, 30, 300),
        (HOST, False, 20, 30, 290),
        ({**PEER, "chunks": 4}, False, 65, 133, 300),
        ({**HOST, "chunks": 4}, False, 65, 163, 290),
    ],
    ids=str,
)
def test_a_steps_launches_and_calls(
    stub, settings, router, launches, driver_calls, most_python_calls
):
    with overlap.Runtime(device="cpu", **settings) as runtime:
        step = step_of(runtime, router=router)
        step(), step()
        stub.log.clear()
        calls = python_calls(step)
        stub.log = [
            call for call in stub.log if call[0] != "cuTensorMapEncodeTiled"
        ]  # new addresses
        assert stub.counts() == (launches, driver_calls)
        assert calls.total() <= most_python_calls, calls


def test_decoding_on_one_rank_is_one_short_plan(stub):
    with overlap.Runtime(device="cpu") as runtime, torch.no_grad():
        experts = overlap.MoE(256, 128, 32, 4, runtime, dtype=torch.bfloat16).experts
        x = torch.zeros(2, 256, dtype=torch.bfloat16)
        step = partial(experts, x, torch.zeros(2, 4).long(), weights := x[:, :4].clone())
        step()
        stub.log.clear()
        calls = python_calls(step)
        launches = [(name, arguments) for name, _, arguments in stub.log if name.islower()]
        assert [name for name, _ in launches] == ["count", "record", "gemv", "gemv", "sum_picks"]
        assert launches[2][1].routing.weights[0] == weights.data_ptr()
        assert calls.total() <= 60, calls


def test_with_a_capacity_the_first_projection_checks_the_ids(stub):
    with overlap.Runtime(device="cpu", capacity_factor=1) as runtime, torch.no_grad():
        layers = [overlap.MoE(256, 128, 32, 4, runtime, dtype=torch.bfloat16) for _ in range(2)]
        x = torch.zeros(2, 256, dtype=torch.bfloat16)
        for number, layer in enumerate(layers):
            stub.log.clear()
            layer.experts(x, torch.zeros(2, 4).long(), x[:, :4].clone())
            names, _, (up, *_) = zip(*(call for call in stub.log if call[0].islower()), strict=True)
            assert names == ("gemv", "gemv", "sum_picks")
            assert (up.fault, up.layer) == (runtime.transport.fault.ctypes.data, number)


@pytest.mark.parametrize("grad", [False, True])
def test_picks_from_an_asynchronous_collective_get_an_address(stub, grad):
    with overlap.Runtime(device="cpu") as runtime, torch.set_grad_enabled(grad):
        experts = overlap.MoE(256, 128, 32, 4, runtime, dtype=torch.bfloat16).experts
        picks = map(AsyncCollectiveTensor, (torch.zeros(2, 4).long(), torch.zeros(2, 4)))
        experts(torch.zeros(2, 256, dtype=torch.bfloat16), *picks)
    routing = next(arguments.routing for name, _, arguments in stub.log if name in ("sort", "gemv"))
    assert routing.own_ids and routing.weights[0]


def test_a_step_that_lowers_anew_is_seen(stub):
    with overlap.Runtime(device="cpu") as runtime:
        step = step_of(runtime)
        step()
        runtime.engine.programs = Cache()
        assert python_calls(step).total() > 4 * python_calls(step).total()


@pytest.mark.parametrize("settings", [{}, PEER, {**HOST, "chunks": 4}], ids=str)
def test_token_counts_share_a_few_plans_and_so_do_layers(stub, settings):
    with overlap.Runtime(device="cpu", **settings) as runtime:
        layers = [overlap.MoE(256, 128, 32, 4, runtime, dtype=torch.bfloat16) for _ in range(3)]
        dice, programs = random.Random(0), runtime.engine.programs
        for _ in range(200):
            step_of(runtime, dice.randrange(1025, 4096), layer=dice.choice(layers))()
        # Two buckets, forward and backward. Over peer, a layer's first call has no forecast.
        assert programs.misses == len(programs) == 4 + 2 * (settings == PEER)


def test_the_cache_is_bounded():
    cache = Cache(size=3)
    assert [cache.get(key, str, key) for key in (1, 2, 3, 1, 4, 3, 1)] == list("1231431")
    assert (len(cache), cache.misses) == (3, 5)


def test_a_replay_has_the_addresses_and_sizes_of_its_own_call(stub):
    with overlap.Runtime(device="cpu", **PEER) as runtime:
        experts, held = overlap.MoE(256, 128, 32, 4, runtime, dtype=torch.bfloat16).experts, []
        for tokens in (40, 63, 33):
            held.append(x := torch.zeros(tokens, 256, dtype=torch.bfloat16))
            stub.log.clear()
            y = experts(x, torch.zeros(tokens, 4).long(), torch.zeros(tokens, 4))
            last = {name: arguments for name, _, arguments in stub.log}
            assert (last["dispatch"].x, last["dispatch"].end_token) == (x.data_ptr(), tokens)
            assert last["combine"].x == last["sum_picks"].out[0] == y.data_ptr()
        assert runtime.engine.programs.misses == 1


@pytest.mark.parametrize("settings", [PEER, HOST], ids=str)
def test_a_mirror_waits_for_as_many_ranks_as_it_plays_before_each_acquire(stub, settings):
    with overlap.Runtime(device="cpu", **settings, chunks=4) as runtime:
        step_of(runtime)()
    waited = {}
    for name, stream, arguments in stub.log:
        if name == "wait for signals":
            assert len(arguments) == 8
            waited[stream] = arguments[0][0]
        elif (handshake := getattr(arguments, "handshake", None)) and handshake.awaited:
            assert (handshake.ranks, handshake.awaited) == (8, waited[stream]), name
    assert [name for name, *_ in stub.log].count("wait for signals") == 2 * (1 + 4 + 4)


def test_a_pass_that_only_dispatches_publishes_after_its_rows_have_come(stub):
    """Else a faster rank could go on to overwrite the receive buffer."""
    with overlap.Runtime(device="cpu", **HOST) as runtime:
        runtime.dispatch(torch.zeros(64, 256), torch.zeros(64, 4).long(), torch.zeros(64, 4), 32)
    names = [name for name, *_ in stub.log]
    copied = names.index("copy")
    published = names.index("signal", copied)
    (name, stream, event), publishing = stub.log[copied + 1], stub.log[published][1]
    assert (name, stream) == ("record", stub.log[copied][1]) and stream != publishing
    assert ("wait", publishing, event) in stub.log[copied:published]
