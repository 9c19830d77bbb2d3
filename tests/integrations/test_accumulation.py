"""When DDP and FSDP2 gather weights and reduce gradients inside `forward_backward`."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import overlap
from tests.integrations.loops import (
    SIZES,
    batches,
    like_the_loop,
    make,
    square,
)
from tests.integrations.models import WRAPPERS, gradients
from tests.ranks import shared_runtime


def test_fsdp_can_reduce_in_each_backward(pools, device):
    settings = {"device": device, "ep_size": 2, "chunks": 2}
    pools(4, device).run(like_the_loop, settings, SIZES[:3], "fsdp", reduce_each=True)


def gathered_in_one_microbatch():
    runtime = shared_runtime(device="cpu")
    model = overlap.fully_shard(make(runtime), runtime)

    def loss_fn(x):
        loss = square(model, x)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        return loss

    overlap.forward_backward(model, loss_fn, batches(runtime, (4,)))


def test_fsdp_reshards_as_usual_when_there_is_no_pair(pools):
    pools(2, "cpu").run(gathered_in_one_microbatch)


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [function.name()] * (function.namespace == "c10d")
        return function(*args, **kwargs or {})


def reductions(settings, wrapper, **options):
    """How many collectives of each kind a step makes, by its number of micro-batches."""
    runtime = shared_runtime(**settings)
    model, counts = WRAPPERS[wrapper](make(runtime, layers=2), runtime), []
    # In the first two steps DDP arranges its buckets, and the transport shares its buffers.
    for count in (4, 4, 1, 4):
        with Collectives() as seen:
            microbatches = batches(runtime, SIZES[:count])
            overlap.forward_backward(model, lambda x: square(model, x), microbatches, **options)
        counts.append([sum(kind in name for name in seen.names) for kind in ("reduce", "gather")])
    sharded = all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert sharded == (wrapper == "fsdp")
    return counts[2:]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_gradients_are_reduced_once_and_weights_gathered_once(pools, wrapper):
    settings = {"device": "cpu", "ep_size": 2, "transport": "peer"}
    one, four = pools(4, "cpu").run(reductions, settings, wrapper)[0]
    # A single micro-batch reshards as usual, and so gathers twice.
    assert four == [one[0], one[1] // 2] and one[0] > 0 and (one[1] > 0) == (wrapper == "fsdp")
    if wrapper == "fsdp":
        each = pools(4, "cpu").run(reductions, settings, wrapper, reduce_each=True)[0][1]
        assert each == [4 * one[0], four[1]]


def users_settings(wrapper):
    runtime = shared_runtime(device="cpu", ep_size=2)
    mixed = MixedPrecisionPolicy(torch.float64, torch.float64)
    options = {"mp_policy": mixed} if wrapper == "fsdp" else {"find_unused_parameters": True}
    model = make(runtime)
    model[0].unused = nn.Parameter(torch.ones(4))
    model, data, results = WRAPPERS[wrapper](model, runtime, **options), batches(runtime, SIZES), []

    def run(part):
        torch.manual_seed(part)
        overlap.forward_backward(model, lambda x: square(model, x), data[part : part + 2])

    for sync in (True, False):
        with contextlib.nullcontext() if sync or wrapper == "fsdp" else model.no_sync():
            if wrapper == "fsdp":
                model.set_requires_gradient_sync(sync)
            run(0)
        first = next(model.parameters()).grad
        if wrapper == "fsdp":
            assert (first is not None) == sync
            model.set_requires_gradient_sync(True)
        else:
            assert (len(set(runtime.engine.group.gather(float(first.sum()), "test"))) == 1) == sync
        run(2)
        results.append(gradients(model))
        model.zero_grad()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_users_own_accumulation_holds(pools, wrapper):
    pools(4, "cpu").run(users_settings, wrapper)
