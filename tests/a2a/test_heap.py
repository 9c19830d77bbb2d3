"""Received rows stay where they landed until their backward pass, and no longer."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import overlap
from overlap.a2a import Format
from tests.cases import Case, assert_matches, build, forward
from tests.ranks import new_runtime

ROW = Format(torch.float32, 128, 1)


@pytest.fixture
def runtime(device):
    with new_runtime(device=device, mirror=4, transport="peer") as runtime:
        yield runtime


def in_use(heap):
    heap.give_back(heap.take())  # which takes in what has been freed
    return sum(segment.size for segment in heap.segments) - sum(span.size for span in heap._free)


def allocate(heap, rows):
    if (span := heap.take()).size < rows * ROW.x_bytes:
        heap.give_back(span)
        heap.grow(rows * ROW.x_bytes)
        span = heap.take()
    return heap.keep(span, rows, ROW, for_good=False)


def test_live_rows_never_overlap_and_freed_ones_join_again(runtime):
    heap, dice, live = runtime.transport.heap, random.Random(0), {}
    for number in range(400):
        live[number] = allocate(heap, dice.randrange(1, 3000)).fill_(number)
        while len(live) > dice.randrange(30):
            gone = dice.choice(list(live))
            assert live.pop(gone).eq(gone).all()
    live.clear()
    assert in_use(heap) == 0
    assert [span.size for span in heap._free] == [segment.size for segment in heap.segments]


@pytest.mark.parametrize("layers", [4, 16])
@pytest.mark.parametrize("sizes", ["ramp", "random"])
def test_segments_that_have_been_outgrown_are_freed(layers, sizes):
    with new_runtime(device="cpu", mirror=4, transport="peer") as runtime:
        heap, dice = runtime.transport.heap, random.Random(0)
        for step in range(100):
            rows = 1000 + 10 * step if sizes == "ramp" else dice.randrange(1000, 2000)
            kept = [allocate(heap, rows + dice.randrange(50)) for _ in range(layers)]
            kept.clear()
        assert sum(segment.size for segment in heap.segments) < 1.15 * layers * 2050 * ROW.x_bytes


def growing_calls(settings):
    """A small call's rows are kept while ever larger calls come and go."""
    with new_runtime(**settings) as runtime:
        small = Case(tokens=(1500,) * 2, hidden=256, experts=8).on(runtime)
        layer = build(small, runtime)
        for tokens in (3000, 6000, 12000):
            backward = forward(small, layer)
            case = replace(small, tokens=(tokens,) * 2)
            assert_matches(forward(case, layer)(), case, runtime)
            assert_matches(backward(), small, runtime)
        return len(runtime.transport.heap.segments)


def test_ranks_free_segments_together(pools, device):
    assert pools(2, device).run(growing_calls, {"device": device, "transport": "peer"}) == [2, 2]


def test_a_view_keeps_its_rows(runtime):
    heap = runtime.transport.heap
    view = allocate(heap, 10)[3:].detach()
    assert in_use(heap) >= 10 * ROW.x_bytes
    del view
    assert in_use(heap) == 0


@pytest.mark.parametrize("device", ["cpu"])  # a GPU rounds such small segments up to 2 MiB
def test_paired_microbatches_leave_little_unused(runtime):
    heap, dice, backward = runtime.transport.heap, random.Random(0), []
    for _ in range(30):
        forward = []
        for _ in range(24):
            forward.append(allocate(heap, dice.randrange(3900, 4100)))
            del backward[-1:]
        backward = forward
    assert sum(segment.size for segment in heap.segments) < 1.15 * 25 * 4000 * ROW.x_bytes


def test_backward_finds_the_rows_where_they_landed(runtime):
    case, heap, saved = Case(tokens=(300,), experts=8).on(runtime), runtime.transport.heap, []
    layer = build(case, runtime)
    x, ids, weights, grad = (part.to(runtime.device) for part in case.inputs(0))
    forward(case, layer)()  # which shows that x is left alone

    def note(tensor):
        saved.append((tensor.data_ptr(), tuple(tensor.shape)))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = layer.experts(x, ids, weights)
    rows = sum(int((ids // 2 == rank).any(1).sum()) for rank in (1, 2, 3))
    (own, _), (received, shape) = saved[:2]
    assert own == x.data_ptr() and shape == (rows, case.hidden)
    assert any(0 <= received - one.own.data_ptr() < one.size for one in heap.segments)
    assert 1 <= in_use(heap) / (rows * case.hidden * x.itemsize) < 1.1
    y.backward(grad)
    assert in_use(heap) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_evaluation_keep_no_rows(runtime, reentrant):
    layer = overlap.MoE(64, 32, 8, 2, runtime)
    x = torch.randn(300, 64, device=runtime.device, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=reentrant)
    with torch.no_grad():
        layer(x)
    assert in_use(runtime.transport.heap) == 0
    y.sum().backward()
    assert in_use(runtime.transport.heap) == 0


def test_rows_that_were_offloaded_come_back(runtime):
    case = Case(tokens=(300,), experts=8).on(runtime)
    layer = build(case, runtime)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        backward = forward(case, layer)
    assert in_use(runtime.transport.heap) == 0
    forward(replace(case, seed=1), layer)
    assert_matches(backward(), case, runtime)


def routing_jumps(settings):
    """Returns how often the rows were sent again, by themselves or with their whole call."""
    with new_runtime(**settings) as runtime:
        transport, repeats = runtime.transport, []
        even = Case(tokens=(3000,) * 4, hidden=512, experts=8, top_k=1).on(runtime)
        layer, allocate = build(even, runtime), transport.allocate

        def counting(exchange, send_again):
            allocate(exchange, lambda: (repeats.append(1), send_again()))

        for picks in (None, None, ((5,),), ((0,), (1,)), None):
            case, before = replace(even, picks=picks), len(repeats) + runtime.engine.calls + 1
            with mock.patch.object(transport, "allocate", counting):
                assert_matches(forward(case, layer)(), case, runtime)
            yield len(repeats) + runtime.engine.calls - before


def repeats(settings):
    return list(routing_jumps(settings))


def test_routing_that_jumps_from_even_to_one_rank(on_ranks, settings):
    shared = settings["transport"] != "collective"
    forecast_by_rank = settings["transport"] == "peer"
    assert on_ranks(4, repeats) == [[shared, 0, shared, forecast_by_rank, 0]] * 4


def test_a_caller_may_add_the_result_to_the_input_in_place(runtime):
    case = Case(tokens=(30,), experts=8).on(runtime)
    experts = build(case, runtime).experts
    x, ids, weights, grad = (part.to(runtime.device) for part in case.inputs(0))
    plain = build(case, runtime).experts
    want = torch.autograd.grad(plain(x, ids, weights), list(plain.parameters()), grad)
    for _ in range(3):
        stream = x.clone()
        stream += experts(stream.view_as(x), ids, weights)
        got = torch.autograd.grad(stream, list(experts.parameters()), grad)
        assert all(map(torch.equal, got, want))
