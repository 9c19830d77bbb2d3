"""The routers' biases under optimizers of every arrangement, against one plain optimizer."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.optim import SGD

import overlap
from tests.integrations.models import batch
from tests.ranks import shared_runtime


def split(model):
    experts = [p for p in model.parameters() if isinstance(p, DTensor)]
    return [p for p in model.parameters() if not isinstance(p, DTensor)], experts


def plain(model):
    return [SGD(overlap.param_groups(model), lr=0)]


def zero(model):
    dense, experts = split(model)
    return [ZeroRedundancyOptimizer(dense, SGD, lr=0), SGD(experts, lr=0)]


def zero_with_frozen_experts(model):
    for parameter in split(model)[1]:
        parameter.requires_grad_(False)
    return zero(model)[:1]


def sharded_by_hand(model):
    dense, experts = split(model)
    return [SGD(experts, lr=0), SGD(dense[dist.get_rank() :: 2], lr=0)]


def master_weights(model):
    return [SGD([p.detach().clone().requires_grad_() for p in model.parameters()], lr=0)]


def routers_only(model):
    return [SGD(split(model)[0], lr=0)]


def biases(arrangement):
    runtime = shared_runtime(device="cpu")
    torch.manual_seed(0)
    model = nn.Sequential(*(overlap.MoE(16, 8, 4, 2, runtime, bias_step=0.01) for _ in range(2)))
    optimizers, seen = arrangement(model), []
    unrelated = SGD(nn.Linear(3, 3).parameters(), lr=0)
    for step in range(3):
        for part in (0, 9):
            model(batch(runtime, step + part)).sum().backward()
            if runtime.rank == 0:
                unrelated.step()
        for optimizer in optimizers:
            optimizer.step()
        seen.append([layer.router.bias.tolist() for layer in model])
    return seen


@pytest.mark.parametrize(
    "arrangement", [zero, zero_with_frozen_experts, sharded_by_hand, master_weights, routers_only]
)
def test_every_bias_moves_once_a_step_by_all_ranks_loads(pools, arrangement):
    expected = pools(2, "cpu").run(biases, plain)[0]
    assert all(max(map(abs, bias)) == pytest.approx(0.01) for bias in expected[0])
    assert pools(2, "cpu").run(biases, arrangement) == [expected] * 2
