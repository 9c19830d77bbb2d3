"""What only a GPU can get wrong: races between streams, host waits, large offsets, memory."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

import overlap
from overlap.cuda import Cache, Event, Plan, Stream, kernel
from overlap.experiments import reference
from tests.cases import Case, build, forward
from tests.ranks import new_runtime, shared_runtime

CASE = Case(tokens=(700,), hidden=512, intermediate=256, experts=8, top_k=3, dtype=torch.bfloat16)
LINKS = pytest.mark.parametrize("transport", ["peer", "host"])


def delay_stream(monkeypatch, runtime, slow):
    """Put a pause on one stream in front of each of our launches."""
    launch = Plan.launch

    def pause_then_launch(plan, *arguments, **fields):
        plan.call(Stream.of_caller(plan.device), pause)
        launch(plan, *arguments, **fields)

    def pause():
        with torch.cuda.stream(slow):
            torch.cuda._sleep(1_000_000)

    monkeypatch.setattr(Plan, "launch", pause_then_launch)
    monkeypatch.setattr(runtime.engine, "programs", Cache())


@pytest.mark.gpu
@LINKS
@pytest.mark.parametrize(
    ("kernels", "mover"), [("auto", "sms"), ("portable", "sms"), ("auto", "copy_engines")]
)
@pytest.mark.parametrize(
    "slow", ["caller", "compute", "send", "receive", "outward", "inward", "deterministic"]
)
def test_delays_do_not_change_a_bit(monkeypatch, transport, kernels, mover, slow):
    runtime = shared_runtime(mirror=4, transport=transport, kernels=kernels, mover=mover)
    layer = build(CASE, runtime)
    with monkeypatch.context() as patch:
        # The same steps, one after another.
        patch.setattr(runtime.partition, "lanes", runtime.engine.inline)
        want = forward(CASE, layer)()
    torch.cuda.synchronize()

    caller = torch.cuda.Stream()
    if slow != "deterministic":
        lanes = runtime.partition.lanes
        delay_stream(
            monkeypatch, runtime, caller if slow == "caller" else getattr(lanes, slow).queue
        )
    torch.use_deterministic_algorithms(slow == "deterministic", warn_only=True)
    try:
        with torch.cuda.stream(caller):
            x, ids, weights, grad = (part.cuda() for part in CASE.inputs(0))
            leaves = [x.requires_grad_(), weights.requires_grad_(), *layer.experts.parameters()]
            # Temporaries as inputs: they are freed at once, and their memory is refilled.
            y = layer.experts(x * 1, ids + 0, weights * 1)
            litter = [torch.full_like(x, torch.nan) for _ in range(4)]
            results = [y.clone(), *torch.autograd.grad(y, leaves, grad * 1)]
            litter += [torch.full_like(x, torch.nan) for _ in range(4)]
            results = [result.cpu() for result in results]
    finally:
        torch.use_deterministic_algorithms(False)
    for (name, wanted), result in zip(want.items(), results, strict=True):
        assert torch.equal(result, wanted.cpu()), name


@pytest.mark.gpu
@pytest.mark.hopper
@LINKS
def test_chunks_give_the_serial_schedules_bits(transport):
    """Not the weight gradients: their sums run over the rows in another order."""
    pipelined, serial = (
        forward(CASE, build(CASE, shared_runtime(mirror=4, transport=transport, **more)))()
        for more in ({}, {"schedule": "serial"})
    )
    for name in ("y", "x", "weights"):
        assert torch.equal(pipelined[name], serial[name]), name


def waits_in(action):
    """Whether the host waits for work that the GPU has when `action` begins, by whatever means."""
    torch.cuda._sleep(1_000_000_000)
    asleep = torch.cuda.current_stream().record_event()
    action()
    waited = asleep.query()
    torch.cuda.synchronize()
    return waited


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{}, {"mirror": 4}, {"mirror": 4, "transport": "peer"}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_forward_waits_only_for_its_counts_and_backward_not_at_all(monkeypatch, settings, dtype):
    layer = overlap.MoE(512, 256, 8, 3, shared_runtime(**settings), dtype=dtype)
    x = torch.randn(300, 512, device="cuda", dtype=dtype, requires_grad=True)
    for _ in range(2):
        layer(x).sum().backward()
    assert not waits_in(layer(x).sum().backward)

    # A pause right after the counts shows any later wait.
    read, pauses = Event.synchronize, []

    def pause_after_reading(event):
        read(event)
        torch.cuda._sleep(1_000_000_000)
        pauses.append(torch.cuda.current_stream().record_event())

    monkeypatch.setattr(Event, "synchronize", pause_after_reading)
    torch.cuda._sleep(100_000_000)
    layer(x)
    assert [pause.query() for pause in pauses] == [False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wait",
    [
        lambda: torch.cuda.current_stream().record_event().synchronize(),
        lambda: torch.cuda.current_stream().synchronize(),
        lambda: torch.ones(1, device="cuda").item(),
    ],
    ids=["event", "stream", "item"],
)
def test_a_planted_wait_is_seen(wait):
    layer = overlap.MoE(512, 256, 8, 3, shared_runtime(mirror=4), dtype=torch.bfloat16)
    x = torch.randn(300, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    x.register_hook(lambda _: wait() and None)
    assert waits_in(layer(x).sum().backward)


def backward_runs_ahead(settings):
    layer = overlap.MoE(512, 256, 8, 3, shared_runtime(**settings), dtype=torch.bfloat16)
    x = torch.randn(300, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for cycles in (0, 0, 2_000_000_000):
        y = layer(x)
        torch.cuda._sleep(cycles)
        asleep = torch.cuda.current_stream().record_event()
        y.sum().backward()
    return not asleep.query()


@pytest.mark.gpu
def test_nccl_does_not_hold_the_host_in_backward(pools):
    assert all(pools(2, "cuda").run(backward_runs_ahead, {"transport": "collective"}))


@pytest.mark.gpu
def test_a_new_token_count_compiles_nothing():
    layer = overlap.MoE(512, 256, 8, 3, shared_runtime(mirror=4), dtype=torch.bfloat16)
    loaded = []
    for tokens in (100, 1, 4099, 0, 777):
        x = torch.randn(tokens, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        layer(x).sum().backward()
        loaded.append(kernel.load.cache_info().misses)
    assert len(set(loaded)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"mirror": 8, "transport": "peer"}], ids=str)
def test_offsets_past_32_bits(settings):
    """The rows from the seven other ranks of a mirror come to just over 2**32 bytes."""
    if torch.cuda.mem_get_info()[0] < 52 * 2**30:
        pytest.skip("needs 52 GiB of free GPU memory")
    with new_runtime(**settings) as runtime:
        experts = overlap.MoE(4096, 64, 8, 8, runtime, dtype=torch.bfloat16).experts
        x, grad = torch.randn(2, 75_000, 4096, device="cuda", dtype=torch.bfloat16)
        ids, weights = torch.rand(75_000, 8, device="cuda").argsort(), torch.rand(75_000, 8).cuda()
        grad[:-64] = 0
        leaves = [x.requires_grad_(), *experts.parameters()]
        y = experts(x, ids, weights)
        got = torch.autograd.grad(y, leaves, grad)
        held = experts.weights()
        want_y = reference.experts(x[-64:].float(), ids[-64:] % len(held.down), weights[-64:], held)
        want = torch.autograd.grad(want_y, leaves, grad[-64:].float())
    pairs = [(y[-64:], want_y), (got[0][-64:], want[0][-64:]), *zip(got[1:], want[1:], strict=True)]
    assert max(reference.worst_row(a.detach(), b.detach()) for a, b in pairs) < 0.04
    del x, grad, y, got, want, leaves, pairs
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_cold_process_with_blocking_launches_and_the_smallest_budget(tmp_path):
    program = (
        "from tests.cases import *\n"
        "from itertools import product\n"
        "for link, mover in product(('host', 'peer'), ('sms', 'copy_engines')):\n"
        "    settings = {'mirror': 8, 'comm_sms': 1, 'transport': link, 'mover': mover}\n"
        "    matches(settings, Case(tokens=(300,), experts=16, top_k=4))\n"
    )
    environment = {**os.environ, "CUDA_LAUNCH_BLOCKING": "1", "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)


@pytest.mark.gpu
def test_reserved_memory_levels_off():
    runtime = shared_runtime(mirror=4)
    layers = [overlap.MoE(256, 128, 8, 2, runtime, dtype=torch.bfloat16) for _ in range(24)]
    counts = torch.randint(1, 600, (200,), generator=torch.Generator().manual_seed(0)).tolist()
    torch.cuda.empty_cache()
    reserved = [torch.cuda.memory_reserved()]
    for tokens in counts:
        x = torch.randn(tokens, 256, device="cuda", dtype=torch.bfloat16)
        for layer in layers:
            x = x + layer(x)
        x.sum().backward()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[100] <= 0.1 * (reserved[100] - reserved[0]) + 4 * 2**20


def test_nothing_of_a_call_outlives_its_backward(device):
    runtime = shared_runtime(device=device, mirror=4)
    layer = overlap.MoE(64, 32, 8, 2, runtime)
    kept = []

    def keep(tensor):
        tensor = tensor.detach()
        kept.append(weakref.ref(tensor))
        return tensor

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            y = layer(torch.randn(40, 64, device=runtime.device))
        routes = weakref.ref(y.grad_fn.call.handle.routes)
        assert kept and all(ref() is not None for ref in kept)
        y.sum().backward()
        assert all(ref() is None for ref in kept)
        del y
        assert routes() is None
    finally:
        gc.enable()
