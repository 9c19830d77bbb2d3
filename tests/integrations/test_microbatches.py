"""`forward_backward` against the plain loop."""

import contextlib
import copy
import gc
import threading
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import overlap
from overlap.errors import ExchangeError, InputError
from overlap.schedulers import Phase, Program, costs, pair
from tests.integrations import models
from tests.integrations.families import stock
from tests.integrations.loops import (
    SIZES,
    batches,
    both_ways,
    like_the_loop,
    make,
    plain_loop,
    square,
)
from tests.integrations.models import WRAPPERS, gradients
from tests.ranks import new_runtime, shared_runtime


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.quick(settings=["peer", "collective"], count=[1, 3])
def test_unequal_microbatches_with_dropout(on_ranks, count):
    on_ranks(2, like_the_loop, SIZES[:count])


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.quick(reentrant=False)
def test_a_mirror_with_buffers_that_grow_in_a_pair(device, transport, reentrant):
    runtime = new_runtime(device=device, mirror=2, transport=transport)
    model = make(runtime, reentrant)
    with runtime:
        torch.manual_seed(1)
        microbatches = batches(runtime, (3, 0, 20_000, 5, 40_000))
        overlap.forward_backward(model, lambda x: model(x).sum() / 1e4, microbatches)
        paired = gradients(model)
        model.zero_grad()
        torch.manual_seed(1)
        plain_loop(model, lambda x: model(x).sum() / 1e4, microbatches)
        torch.testing.assert_close(paired, gradients(model))


def growing_on_one_node(settings):
    runtime = new_runtime(**settings, ranks_per_node=2, timeout=30)
    model = make(runtime, layers=2)
    for block in model[1:]:
        block.moe.router.bias[:2] = 9  # all go to the first node
    with runtime:
        overlap.forward_backward(model, lambda x: model(x).mean(), batches(runtime, (3, 4000, 3)))
        runtime.check()
    assert all(grad.isfinite().all() for grad in gradients(model).values())


@pytest.mark.quick(settings="peer")
def test_two_hops(on_ranks, settings):
    on_ranks(4, growing_on_one_node)
    on_ranks(4, two_hops)


def two_hops(settings):
    like_the_loop({**settings, "ranks_per_node": 2, "chunks": 2}, SIZES[:3], reentrant=False)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.quick(reentrant=False)
def test_wrappers_and_activation_checkpointing(pools, device, wrapper, reentrant):
    settings = {"device": device, "ep_size": 2, "chunks": 2}
    pools(4, device).run(like_the_loop, settings, SIZES[:3], wrapper, reentrant)


def converted(settings, family, count, wrapper, checkpointing):
    runtime = shared_runtime(**settings)
    random = torch.Generator().manual_seed(runtime.rank)
    texts = [torch.randint(3, 64, (1, 2 + n), generator=random) for n in SIZES[:count]]

    def build():
        model = overlap.parallelize(stock(family), runtime).to(runtime.device).train()
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.2
        if checkpointing:
            model.gradient_checkpointing_enable()
        return WRAPPERS[wrapper](model, runtime)

    def loss_of(model, text):
        text = text.to(runtime.device)
        return model(text, labels=text, output_router_logits=True, use_cache=False).loss

    both_ways(build, loss_of, texts)


@pytest.mark.parametrize(
    "case",
    [
        ("qwen3_moe", 1, "ddp", False),
        ("gpt_oss", 2, "ddp", True),
        ("mixtral", 3, "fsdp", True),
        pytest.param(("qwen3_moe", 8, "fsdp", False), marks=pytest.mark.quick(device="cuda")),
    ],
    ids=str,
)
def test_a_transformers_model(pools, device, case):
    pools(2, device).run(converted, {"device": device}, *case)


def test_selective_checkpointing(device):
    like_the_loop({"device": device, "mirror": 2}, SIZES[:3], reentrant="selective")
    assert not is_in_torch_dispatch_mode()


def test_a_loss_that_switches_the_model_for_a_reference_pass(device):
    runtime = shared_runtime(device=device, mirror=2)

    def build():
        lora = peft.LoraConfig(target_modules=["0", "dense"], init_lora_weights=False)
        return peft.get_peft_model(make(runtime, reentrant=True), lora)

    def distance(model, x):
        with torch.no_grad(), model.disable_adapter():
            reference = model.eval()(x)
        return (model.train()(x) - reference).square().mean()

    both_ways(build, distance, batches(runtime, SIZES[:3]))


def own_experts(settings):
    runtime = shared_runtime(**settings)
    both_ways(lambda: models.make(runtime, "ddp"), square, batches(runtime, SIZES[:3]))

    def echo(model, x):
        got = runtime.dispatch(model(x), x[:, :2].gt(0).long() * 2, x[:, :2], num_experts=4)
        return runtime.combine(got.x, got).square().mean()

    both_ways(lambda: make(runtime), echo, batches(runtime, SIZES[:3]))


@pytest.mark.quick(settings="peer")
def test_dispatch_and_combine_of_the_users_own(on_ranks):
    on_ranks(2, own_experts)


@pytest.mark.parametrize("one_turn", [False, True])
def test_a_pair_runs_the_schedule_that_was_checked(device, one_turn):
    order, add = [], Program._add

    def add_with_a_note(program, step, lower, after):
        def noting(plan, step):
            plan.call(program._caller, lambda: interleaver.paired and order.append(step))
            lower(plan, step)

        return add(program, step, noting, after)

    with new_runtime(device=device, mirror=2, chunks=2) as runtime:
        model, interleaver = make(runtime, layers=2), runtime.engine.interleaver
        with (
            mock.patch.object(Program, "_add", add_with_a_note),
            mock.patch.object(costs, "one_turn", return_value=one_turn),
        ):
            overlap.forward_backward(model, lambda x: square(model, x), batches(runtime, (4, 4)))
    checked = pair(2, shared=True, one_turn=one_turn)
    block = [str(step) for step in checked if step.phase not in (Phase.DENSE, Phase.ALLOCATE)]
    assert list(map(str, order)) == 2 * block


def test_each_side_has_the_callers_settings(device):
    runtime = shared_runtime(device=device, mirror=2, confine_dense=False)
    model, results = make(runtime, reentrant=False), []
    side = torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()

    def note(*_):
        stream = torch.cuda.current_stream() if device == "cuda" else None
        seen.append((torch.is_autocast_enabled(device), torch.is_grad_enabled(), stream))

    model[2].register_forward_hook(note)
    model[2].register_full_backward_hook(note)
    data = batches(runtime, SIZES[:3])
    runtime.check()
    for run in (plain_loop, overlap.forward_backward):
        seen = []
        torch.manual_seed(0)
        with side, torch.autocast(device, torch.bfloat16), FlopCounterMode(display=False) as flops:
            losses = run(model, lambda x: square(model, x), data)
            results.append(
                (sorted(seen, key=str), flops.get_total_flops(), list(map(float, losses)))
            )
    assert results[0] == results[1] and len(seen) == 6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("transport", "asked", "confined"),
    [("host", "auto", True), ("peer", "auto", False), ("host", False, False), ("peer", True, True)],
)
def test_dense_layers_are_confined_on_a_slow_link(transport, asked, confined):
    settings = {"device": "cuda", "mirror": 2, "transport": transport, "confine_dense": asked}
    like_the_loop(settings, SIZES[:3])
    runtime, streams = shared_runtime(**settings), []
    layer = overlap.MoE(64, 32, 4, 2, runtime)
    layer.register_forward_hook(lambda *_: streams.append(torch.cuda.current_stream()))
    overlap.forward_backward(layer, lambda x: layer(x).sum(), torch.randn(2, 8, 64, device="cuda"))
    assert [stream == runtime.partition.dense.queue for stream in streams] == [confined] * 2


class PeakBytes(TorchDispatchMode):
    """Of the storage that operations in this mode have made."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {
            t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)
        }
        self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage())._cdata not in given:
                self.live[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("layers", [1, 4])
@pytest.mark.quick(layers=1)
def test_no_more_than_two_microbatches_are_alive(layers):
    runtime = shared_runtime(device="cpu", mirror=2, transport="peer")
    model, data, peaks = make(runtime, layers=layers), batches(runtime, (2000,) * 4), []
    gc.disable()
    try:
        for run in (plain_loop, overlap.forward_backward):
            with PeakBytes() as memory:
                run(model, lambda x: square(model, x), data)
            peaks.append(memory.peak)
    finally:
        gc.enable()
    assert peaks[0] < peaks[1] <= 2 * 1.1 * peaks[0]


def with_a_fault(model, where, at=2):
    """Makes the middle block raise in the forward or the backward of a micro-batch."""
    calls = iter(range(99))

    def hook(*_):
        if next(calls) == at:
            raise KeyError("label")

    register = {"forward": "register_forward_hook", "backward": "register_full_backward_hook"}
    return getattr(model[2], register[where])(hook)


def one_rank_raises(settings, where):
    threads = set(threading.enumerate())
    with new_runtime(**settings, timeout=120) as runtime:
        model = make(runtime)
        expected = pytest.raises(ExchangeError, match=r"rank 1 raised KeyError\('label'\) in forw")
        if runtime.rank == 1:
            with_a_fault(model, where)
            expected = pytest.raises(KeyError, match="label")
        with expected:
            overlap.forward_backward(model, lambda x: square(model, x), batches(runtime, SIZES))
        assert "overlap-backward" not in {new.name for new in set(threading.enumerate()) - threads}
        dist.all_reduce(torch.zeros(1))
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive(), thread.name


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_on_one_rank_ends_all(on_ranks, where):
    on_ranks(2, one_rank_raises, where)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_one_process_is_left_as_the_plain_loop_leaves_it(device, where):
    runtime = shared_runtime(device=device, mirror=2)
    model, results = make(runtime), []
    for run in (plain_loop, overlap.forward_backward):
        fault = with_a_fault(model, where)
        torch.manual_seed(0)
        with pytest.raises(KeyError):
            run(model, lambda x: square(model, x), batches(runtime, SIZES))
        fault.remove()
        results.append(copy.deepcopy(gradients(model)))
        model.zero_grad()
    torch.testing.assert_close(*results)
    like_the_loop({"device": device, "mirror": 2}, SIZES[:2])


def test_wrong_arguments_are_named():
    runtime = shared_runtime(device="cpu", mirror=2)
    model, data = make(runtime), batches(runtime, (3, 3))
    assert overlap.forward_backward(model, model, []) == []
    with pytest.raises(InputError, match=r"one number, not \[3, 16\]"):
        overlap.forward_backward(model, model, data)
    with pytest.raises(InputError, match="Module, not function"):
        overlap.forward_backward(square, model, data)
