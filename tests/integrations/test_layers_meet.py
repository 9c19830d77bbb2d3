"""Rank 0 takes one layer and rank 1 another of the same shape."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import overlap
from overlap.errors import ExchangeError
from tests.ranks import new_runtime

X = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))


def call(layers, mine, runtime):
    mine(X)


def wrap(layers, mine, runtime):
    overlap.replicate(mine, runtime)


def average(layers, mine, runtime):
    wrapped = {layer: overlap.replicate(layer, runtime) for layer in layers}
    wrapped[mine](X).sum().backward()


def clip(layers, mine, runtime):
    nn.Sequential(*layers)(X).sum().backward()
    overlap.clip_grad_norm_(mine.parameters(), 1.0)


def move_bias(layers, mine, runtime):
    nn.Sequential(*layers)(X).sum().backward()
    torch.optim.SGD(overlap.param_groups(mine), lr=0).step()


def meet(action, ep_size, clone):
    with new_runtime(device="cpu", ep_size=ep_size, timeout=30) as runtime:
        layer = overlap.MoE(16, 8, 4, 2, runtime, bias_step=0.01)
        if action is average:  # DDP's own reduction has no check
            layer.router.requires_grad_(False)
        layers = [layer, clone(layer)]
        with pytest.raises(ExchangeError, match=r"out of step: .*layer (0|1000000)\b"):
            action(layers, layers[runtime.rank], runtime)
        dist.barrier()


@pytest.mark.parametrize(
    ("action", "ep_size", "clone"),
    [
        (call, 2, copy.deepcopy),
        (call, 2, AveragedModel),
        (wrap, 1, copy.deepcopy),
        (average, 1, copy.deepcopy),
        (clip, 2, copy.deepcopy),
        (move_bias, 2, copy.deepcopy),
    ],
)
def test_a_layer_and_its_copy_do_not_pass_for_each_other(pools, action, ep_size, clone):
    pools(2, "cpu").run(meet, action, ep_size, clone)


def copies_in_step():
    with new_runtime(device="cpu", timeout=30) as runtime:
        layer = overlap.MoE(16, 8, 4, 2, runtime)
        twins = [copy.deepcopy(layer), copy.deepcopy(layer)]
        twins.append(copy.deepcopy(twins[0]))
        if runtime.rank == 0:
            copy.deepcopy(layer)
        later = overlap.MoE(16, 8, 4, 2, runtime)
        assert later(X).isfinite().all() and all(torch.equal(t(X), layer(X)) for t in twins)
        return [each.experts._overlap.number for each in (layer, *twins, later)]


def test_copies_work_and_one_ranks_own_disturbs_nothing(pools):
    assert pools(2, "cpu").run(copies_in_step) == [[0, 1000000, 2000000, 3000000, 1]] * 2
