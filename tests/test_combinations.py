"""Shapes, routing, ranks, the runtime's settings and the wrapper, drawn together."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn

import overlap
from overlap.experiments import reference
from overlap.experts import ACTIVATIONS, Weights
from tests import cases
from tests.a2a.spares.common import copies_always_pay
from tests.integrations.models import WRAPPERS, whole
from tests.ranks import new_runtime

QUICK, ALL = 16, 300


def draw(seed, device):
    """The number of processes, the runtime's settings, a case for each micro-batch, the wrapper."""
    pick = random.Random(seed).choice
    size = pick([1, 2, 2, 3, 4, 4])
    settings = {
        "device": device,
        "transport": pick(["peer", "host", "collective"][: 2 + (size > 1)]),
        "schedule": pick(["paired", "paired", "chunked", "serial"]),
        "chunks": pick([1, 2, 3, 5]),
        "partition": pick(["green", "cap", "off"]),
        "comm_sms": pick([4, 7, 20]),
        "dispatch_dtype": pick(["auto", "bf16", "fp8"]),
        "mirror": pick([None, 2, 4]) if size == 1 else None,
    }
    if size == 4:
        settings |= pick([{}, {"ep_size": 1}, {"ep_size": 2}, {"ranks_per_node": 2}])
    experts = (settings["mirror"] or size) * pick([1, 2, 3])
    top_k = pick(range(1, min(experts, 5) + 1))
    odd = tuple(tuple(pick(range(-1, experts)) for _ in range(top_k)) for _ in range(pick([1, 7])))
    case = cases.Case(
        hidden=pick([24, 64, 131, 264]),
        intermediate=pick([16, 37, 136]),
        experts=experts,
        top_k=top_k,
        picks=pick([None, odd]),
        dtype=pick([torch.float32, torch.bfloat16, torch.float16]),
        activation=pick(["silu", "silu", "gelu"]),
        bias=pick([False, False, True]),
        expert_dtype=pick(["bf16", "bf16", "fp8"]),
    )
    microbatches = [
        replace(case, seed=number, tokens=tuple(pick([0, 1, 9, 70]) for _ in range(size)))
        for number in range(pick([1, 2, 3]))
    ]
    wrapper = pick(list(WRAPPERS)) if size > 1 else "none"
    settings |= pick([{}, {}, {"comm_sms": "auto", "chunks": "auto"}])
    settings |= pick([{}, {}, {"capacity_factor": 4}])  # which no routing on four ranks exceeds
    if settings["transport"] != "collective" and "capacity_factor" not in settings:
        settings["mover"] = pick(["sms", "copy_engines"])
    if device == "cpu" or settings["transport"] == "peer":
        settings["spare_experts"] = pick([0, 1, 3])
    if settings["mirror"] == 4 or (size == 4 and device == "cpu"):  # a GPU would need a plugin
        nodes = {"network": "kernels", "ranks_per_node": pick([1, 2]), "mover": "sms"}
        settings |= pick([{}, nodes])
    return size, settings, microbatches, wrapper


class Model(nn.Module):
    """The experts behind a dense parameter that changes nothing."""

    def __init__(self, case, runtime):
        super().__init__()
        self.ones = nn.Parameter(torch.ones(case.hidden, dtype=case.dtype, device=runtime.device))
        self.experts = cases.build(case, runtime).experts

    def forward(self, x, ids, weights):
        return self.experts(x * self.ones, ids, weights)


def run(model, runtime, microbatches):
    """For each micro-batch, the output and the gradients of x and of the routing weights."""
    inputs = [[t.to(runtime.device) for t in case.inputs(runtime.rank)] for case in microbatches]
    outputs = []

    def loss(batch):
        x, ids, weights, grad = batch
        y = model(x.requires_grad_(), ids, weights.requires_grad_())
        outputs.append(y.detach())
        return (y * grad).sum()

    overlap.forward_backward(model, loss, inputs)
    return [
        (y, x.grad, weights.grad) for y, (x, _, weights, _) in zip(outputs, inputs, strict=True)
    ]


def expect(runtime, microbatches, ranks):
    """The same, and the parameters' gradients for the mean of these ranks' losses."""
    case = microbatches[0]
    held = cases.held_experts(case, runtime)
    _, *matrices = (p.double().requires_grad_() for p in case.parameters(held).values())
    experts, mine = Weights(*matrices, activation=ACTIVATIONS[case.activation]), []
    fp8 = {"fp8_rows": runtime.config.dispatch_dtype == "fp8"}
    fp8["fp8_experts"] = case.expert_dtype == "fp8"
    for rank in ranks:
        for batch in microbatches:
            x, ids, weights, grad = batch.inputs(rank)
            x, weights = x.double().requires_grad_(), weights.double().requires_grad_()
            y = reference.experts(x, torch.where(ids < 0, ids, ids % held), weights, experts, **fp8)
            y.backward(grad.double())
            mine += [(y.detach(), x.grad, weights.grad)] * (rank == runtime.rank)
    return mine, [matrix.grad / len(ranks) for matrix in matrices]


def matches(seed, device):
    _, settings, microbatches, wrapper = draw(seed, device)
    case = microbatches[0]
    with copies_always_pay(), new_runtime(**settings, timeout=60) as runtime:
        inner = Model(case, runtime)
        results = run(WRAPPERS[wrapper](inner, runtime), runtime, microbatches)
        grads = [whole(parameter.grad) for parameter in inner.experts.parameters()]
        runtime.check()
        ranks = runtime.transport.health.peers if wrapper == "none" else range(runtime.world_size)
        want, want_grads = expect(runtime, microbatches, ranks)
    limit = 0.15 if case.expert_dtype == "fp8" else cases.TOLERANCE[case.dtype]
    names = ["y", "x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"]
    got, want = ([*map(torch.cat, zip(*parts, strict=True))] for parts in (results, want))
    # A routing gradient is one sum, which may nearly cancel. The row of x's gives it a scale.
    for parts in (got, want):
        parts[2] = torch.cat([parts[2], parts[1]], 1)
    for name, one, other in zip(names, got + grads, want + want_grads, strict=False):
        error = reference.worst_row(one.cpu(), other)
        assert error < limit, f"a row of {name} is off by {error}: {settings} {case} {wrapper}"


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(ALL)]
)
def test_a_combination_matches_the_reference(pools, device, seed):
    size = draw(seed, device)[0]
    pools(size, device).run(matches, seed, device) if size > 1 else matches(seed, device)
