"""An error in the first forward of `forward_backward`, on all ranks or on some."""

import time

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.errors import ExchangeError, InputError
from tests.integrations.loops import batches, make, square
from tests.integrations.models import WRAPPERS, gradients
from tests.ranks import new_runtime


def wrong_width(model, x):
    return model(x[:, :5])


def out_of_memory(model, x):
    time.sleep(0.3 * dist.get_rank())
    raise torch.OutOfMemoryError


def bad_id(model, x):
    layer = next(m for m in model.modules() if isinstance(m, overlap.MoE))
    ids = torch.full((len(x), 1), 4 * dist.get_rank())
    return layer.experts(x, ids, x[:, :1])


def all_raise(wrapper):
    with new_runtime(device="cpu", timeout=60) as runtime:
        model, data = WRAPPERS[wrapper](make(runtime, layers=1), runtime), batches(runtime, (3, 4))

        def step():
            torch.manual_seed(0)
            model.zero_grad()
            overlap.forward_backward(model, lambda x: square(model, x), data)
            return gradients(model)

        before = step()
        for fault, error in (
            (out_of_memory, torch.OutOfMemoryError),
            (wrong_width, RuntimeError),
            (lambda model, x: model(x), InputError),
            *[(bad_id, InputError)] * (wrapper == "ddp"),
        ):
            with pytest.raises(error):
                overlap.forward_backward(model, lambda x, fault=fault: fault(model, x), data)
            torch.testing.assert_close(step(), before)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_an_error_on_every_rank_leaves_the_runtime_usable(pools, wrapper):
    pools(2, "cpu").run(all_raise, wrapper)


def some_raise(others):
    """Rank 1 skips its batch. Its next one must not meet the others' first."""
    with new_runtime(device="cpu", timeout=10**4) as runtime:
        model, data = make(runtime, layers=1), batches(runtime, (3, 4))

        def loss_fn(x):
            if error := KeyError if runtime.rank == 1 else others:
                raise error
            return square(model, x)

        with pytest.raises(KeyError if runtime.rank == 1 else others or ExchangeError):
            overlap.forward_backward(model, loss_fn, data)
        dist.barrier()
        with pytest.raises(ExchangeError, match=r"rank \d raised .*Error.* in forward_backward"):
            runtime.check()


@pytest.mark.parametrize("others", [None, ValueError])
def test_an_error_on_some_ranks_still_ends_the_job(pools, others):
    pools(2, "cpu").run(some_raise, others)
