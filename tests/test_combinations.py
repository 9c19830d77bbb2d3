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
#: A number that was rounded to the rows' dtype first may fall on the other side of an FP8 step.
#: That can move one row far, but not many. With no rounding at all, a tensor is off by 0.05.
FP8_ROW, FP8_WHOLE = 0.15, {torch.float32: 2e-3, torch.float16: 0.025, torch.bfloat16: 0.04}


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
        activation=pick(["silu", "gelu_tanh", "gelu"]),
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
    settings |= pick([{}, {}, {"gemm_tile": 128}, {"gemm": "torch"}, {"kernels": "portable"}])
    settings["confine_dense"] = pick(["auto", False, True])
    if case.expert_dtype == "fp8" and pick([False, True]):  # what the fused FP8 kernels take
        fused = {"hidden": 128, "intermediate": 128, "bias": False}
        microbatches = [replace(batch, **fused) for batch in microbatches]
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


def measured(settings, microbatches, wrapper):
    """Ours and the reference's results by name, and this rank's routing weights of real picks."""
    with copies_always_pay(), new_runtime(**settings, timeout=60) as runtime:
        inner = Model(microbatches[0], runtime)
        results = run(WRAPPERS[wrapper](inner, runtime), runtime, microbatches)
        grads = [whole(parameter.grad) for parameter in inner.experts.parameters()]
        runtime.check()
        ranks = runtime.transport.health.peers if wrapper == "none" else range(runtime.world_size)
        sides = ((results, grads), expect(runtime, microbatches, ranks))
    names = ["y", "x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"]
    got, want = (
        dict(zip(names, [*map(torch.cat, zip(*rows, strict=True)), *more], strict=False))
        for rows, more in sides
    )
    inputs = (batch.inputs(runtime.rank) for batch in microbatches)
    picked = torch.cat([weights * (ids >= 0) for _, ids, weights, _ in inputs])
    return {name: one.cpu() for name, one in got.items()}, want, picked


def faults(case, got, want, picked):
    """What is off by more than rounding explains."""
    tolerance, fp8, found = cases.TOLERANCE[case.dtype], case.expert_dtype == "fp8", []
    # A routing gradient is one sum, which may nearly cancel. Its terms are as large together as its
    # expert's result, since the output's gradient is standard normal.
    sizes = want["y"].norm(dim=1) / picked.norm(dim=1).clamp(min=1e-9)
    errors = (got["weights"] - want["weights"]).abs()
    if not (errors <= 1.5 * tolerance * sizes[:, None] * (picked > 0)).all():
        found.append(f"a routing gradient is off by {(errors / sizes[:, None]).max():.3g}")
    for name in want.keys() - {"weights"}:
        if (error := reference.worst_row(got[name], want[name])) >= (FP8_ROW if fp8 else tolerance):
            found.append(f"a row of {name} is off by {error:.3g}")
        error, norm = (got[name] - want[name]).norm(), want[name].norm()
        has_many_rows = want[name].shape[:-1].numel() >= 8
        if fp8 and has_many_rows and not error <= FP8_WHOLE[case.dtype] * norm:
            found.append(f"all of {name} is off by {error / norm:.3g}")
    return found


def matches(seed, device):
    _, settings, microbatches, wrapper = draw(seed, device)
    case = microbatches[0]
    assert faults(case, *measured(settings, microbatches, wrapper)) == [], (settings, case, wrapper)


@pytest.mark.parametrize("dtype", FP8_WHOLE, ids=str)
def test_the_bounds_catch_one_routing_gradient_and_experts_that_do_not_round(dtype):
    case = cases.Case(tokens=(70,), dtype=dtype, expert_dtype="fp8")
    got, want, picked = measured({"device": "cpu"}, [case], "none")
    assert faults(case, got, want, picked) == []
    routing = got["weights"].clone()
    routing.view(-1)[routing.abs().argmax()] *= 1.05
    (fault,) = faults(case, got | {"weights": routing}, want, picked)
    assert fault.startswith("a routing gradient")
    unrounded, *_ = measured({"device": "cpu"}, [replace(case, expert_dtype="bf16")], "none")
    assert any(one.startswith("all of y") for one in faults(case, unrounded, want, picked))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(ALL)]
)
def test_a_combination_matches_the_reference(pools, device, seed):
    size = draw(seed, device)[0]
    pools(size, device).run(matches, seed, device) if size > 1 else matches(seed, device)
