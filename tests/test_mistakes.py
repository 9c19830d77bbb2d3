"""Ordinary mistakes get an error that names them."""

import pickle

import numpy as np
import pytest
import torch

import overlap
from tests.ranks import new_runtime, shared_runtime

X = torch.ones(3, 8, requires_grad=True)


def layer(runtime, **options):
    return overlap.MoE(8, 8, 4, 2, runtime, **options)


def twice_through_a_dispatch(runtime):
    got = runtime.dispatch(X, torch.zeros(3, 1).long(), torch.ones(3, 1), 4)
    torch.autograd.grad(runtime.combine(got.x, got).sum(), X, create_graph=True)


MISTAKES = {
    "runtime must be an overlap.Runtime": lambda r: layer(None),
    "dtype must be one of torch.bfloat16": lambda r: layer(r, dtype="bf16"),
    "not torch.float8_e4m3fn": lambda r: layer(r, dtype=torch.float8_e4m3fn),
    "give it to Runtime": lambda r: layer(r, device="cpu"),
    "did you mean shared_experts": lambda r: layer(r, shared_expert=1),
    "mask must be a tensor of bools": lambda r: layer(r)(X, torch.tensor([0, 0, -1e9])),
    "no second derivative": lambda r: torch.autograd.grad(layer(r)(X).sum(), X, create_graph=True),
    "create_graph=True is refused": twice_through_a_dispatch,
    "cannot be pickled": lambda r: pickle.dumps(layer(r)),
    "model must be a Module, not str": lambda r: overlap.parallelize("a name", r),
    "not generator": lambda r: overlap.param_groups(layer(r).parameters()),
    "not the model": lambda r: overlap.clip_grad_norm_(layer(r), 1),
    "model must be a Module, not Runtime": lambda r: overlap.replicate(r, layer(r)),
    "wrapped already": lambda r: overlap.fully_shard(overlap.replicate(layer(r), r), r),
    "loss_fn must be a function": lambda r: overlap.forward_backward(layer(r), [X], sum),
    "must be a Module, not str": lambda r: overlap.save_checkpoint(layer(r), "a folder"),
    "timeout: must be less than": lambda r: overlap.Runtime(timeout=1e30),
    "without a thousands point": lambda r: overlap.Runtime(bytes_in_flight="43.000"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(overlap.OverlapError, match=message):
        MISTAKES[message](shared_runtime(device="cpu"))


def test_sizes_may_be_numpys():
    moe = overlap.MoE(*np.array([8, 8, 4, 2]), shared_runtime(device="cpu"))
    assert moe(X).shape == X.shape


def test_an_optimizer_that_was_never_saved(tmp_path):
    moe = layer(shared_runtime(device="cpu"))
    overlap.save_checkpoint(tmp_path, moe)
    with pytest.raises(overlap.OverlapError, match="saved without an optimizer"):
        overlap.load_checkpoint(tmp_path, moe, torch.optim.SGD(moe.parameters()))


def with_the_wrong_runtime():
    moe = layer(shared_runtime(device="cpu"))
    with new_runtime(device="cpu", ep_size=1) as other:
        for wrap in (overlap.replicate, overlap.fully_shard):
            with pytest.raises(overlap.OverlapError, match="another runtime"):
                wrap(moe, other)
    with pytest.raises(overlap.OverlapError, match="closed"):
        other.slowest_rank()


def test_another_runtime_or_a_closed_one(pools):
    pools(2, "cpu").run(with_the_wrong_runtime)
