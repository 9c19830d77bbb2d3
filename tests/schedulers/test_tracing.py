"""A gap in a timeline reads as an exposed transfer, so no work may be missing from it."""

import time

import pytest
import torch

import overlap
from overlap.schedulers import recording
from overlap.schedulers.tracing import OTHER
from tests.integrations.loops import batches, make
from tests.ranks import shared_runtime


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize("schedule", ["serial", "chunked", "paired"])
def test_every_dense_layer_lies_in_a_span(schedule, transport, reentrant):
    runtime = shared_runtime(device="cpu", mirror=2, transport=transport, schedule=schedule)
    model, moments = make(runtime, reentrant), []

    def note(*_):
        moments.append(time.perf_counter() * 1e3)

    for block in model[1:]:
        block.dense.register_forward_hook(note)
        block.dense.weight.register_hook(note)
    with recording(torch.device("cpu")) as trace:
        overlap.forward_backward(model, lambda x: model(x).sum(), batches(runtime, (9, 4, 7, 5)))

    spans = [span for span in trace.spans() if span.track == OTHER]
    covers = [sum(s.start <= at - trace._origin.queued <= s.end for s in spans) for at in moments]
    passes = 2 if reentrant is None else 3
    assert covers == [1] * (4 * 3 * passes)
