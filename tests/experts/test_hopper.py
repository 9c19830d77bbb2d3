"""The fused kernels against float64, held to the error of PyTorch's own kernels."""

import random
from dataclasses import replace

import pytest
import torch

import overlap
from overlap.cuda import Stream, driver
from overlap.experiments import reference
from overlap.experts import Batch, Weights, choose
from overlap.fp8 import pack
from tests.ranks import shared_runtime

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

NAMES = ("output", "x", "routing", "gate_up", "down")


class Problem:
    """Random sizes, chunks, and loads, with empty experts and missing picks."""

    def __init__(self, seed, dtype, fp8=False):
        dice = random.Random(seed)
        torch.manual_seed(seed)
        hidden = dice.choice([8, 64, 136, 256, 520, 1024, 2880])
        intermediate = dice.choice([8, 64, 72, 128, 264, 768])
        if fp8:
            hidden, intermediate = dice.choice([128, 640, 2048]), dice.choice([128, 384, 768])
        self.fp8 = fp8
        self.experts, self.top_k = dice.choice([1, 3, 8, 33]), dice.choice([1, 2, 5, 8, 11])
        rows = dice.choice([40, 129, 700, 3000])
        self.device = torch.device("cuda", torch.cuda.current_device())

        def normal(*shape, scale=1.0):
            return (torch.randn(shape, device=self.device) * scale).to(dtype)

        self.x, self.grad = normal(rows, hidden), normal(rows, hidden)
        self.weights = Weights(
            normal(self.experts, 2 * intermediate, hidden, scale=hidden**-0.5),
            normal(self.experts, hidden, intermediate, scale=intermediate**-0.5),
        )
        loads = [0.2, 1] + [dice.choice([0, 0.01, 1, 4]) for _ in range(self.experts - 1)]
        picks = torch.multinomial(torch.tensor(loads), rows * self.top_k, replacement=True) - 1
        self.ids = picks.view(rows, self.top_k).int().to(self.device)
        self.routing = torch.rand(rows, self.top_k, device=self.device)
        bounds = [0, *sorted(dice.choices(range(rows), k=dice.choice([0, 1, 3]))), rows]
        self.chunks = [slice(*pair) for pair in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007

    def run(self, kernels, sms=None, tile=256):
        counts = [
            (self.ids[rows].flatten() + 1).bincount(minlength=self.experts + 1)[1:].tolist()
            for rows in self.chunks
        ]
        x, grad = (pack(rows) if self.fp8 else rows for rows in (self.x, self.grad))
        batch, weights = Batch(x, self.top_k, self.chunks, counts), self.weights
        stream = Stream(
            self.device, torch.cuda.current_stream(), sms or driver.sm_count(self.device)
        )
        path = choose(self.weights, self.top_k, kernels, fp8=self.fp8, tile=tile)
        if self.fp8:
            weights = replace(weights, quantized=path.quantize(weights.gate_up, weights.down))
        assert path.name == ("hopper" if kernels == "auto" else "torch")
        out, grad_x, grad_routing = (
            torch.full_like(like, torch.nan) for like in (self.x, self.x, self.routing)
        )
        with driver.context(self.device):
            forward = path.forward(weights, batch, stream)
            for chunk, rows in enumerate(self.chunks):
                forward.run(chunk, self.ids[rows], self.routing[rows], out[rows])
            wanted = (True, True, False, False)
            backward = path.backward(self.weights, batch, stream, forward.saved, grad, wanted)
            for chunk, rows in enumerate(self.chunks):
                backward.run(chunk, grad_x[rows], grad_routing[rows])
            backward.weight_grads(0.5)
        return [out, grad_x, grad_routing, *backward.grads[:2]]

    def exact(self):
        parts = (self.x, self.routing, self.weights.gate_up, self.weights.down)
        x, routing, gate_up, down = leaves = [part.double().requires_grad_() for part in parts]
        y = reference.experts(x, self.ids, routing, Weights(gate_up, down))
        grads = torch.autograd.grad(y, leaves, self.grad.double())
        return [y.detach(), *grads[:2], grads[2] / 2, grads[3] / 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(24))
def test_as_accurate_as_pytorch_and_repeatable(seed, dtype):
    problem = Problem(seed, dtype)
    ours, theirs, exact = problem.run("auto"), problem.run("torch"), problem.exact()
    for name, got, other, want in zip(NAMES, ours, theirs, exact, strict=True):
        assert (got - want).norm() <= 1.5 * (other - want).norm(), name
        assert reference.worst_row(got, want) <= 1.5 * reference.worst_row(other, want) < 0.1, name
    for sms in (None, 2, 7):
        assert all(map(torch.equal, ours, problem.run("auto", sms)))
    assert all(map(torch.equal, ours, problem.run("auto", 6, tile=128)))


def test_a_nan_row_stays_out_of_other_experts_gradients():
    problem = Problem(0, torch.bfloat16)
    problem.weights = Weights(*(w[:1].repeat(2, 1, 1) for w in problem.weights.tensors()[:2]))
    problem.experts = 2
    problem.ids[:] = 0
    problem.ids[-1], problem.x[-1], problem.grad[-1] = 1, torch.nan, torch.nan
    *_, gate_up, down = problem.run("auto")
    assert gate_up[0].isfinite().all() and down[0].isfinite().all()
    assert gate_up[1].isnan().all()


@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        ({}, "hopper", "fused"),
        ({"dtype": torch.float32}, "torch", "not torch.float32"),
        ({"hidden_size": 68}, "torch", "multiples of 8"),
        ({"activation": "relu"}, "torch", "not relu"),
        ({"expert_dtype": "fp8"}, "torch", "multiples of 128"),
        ({"expert_dtype": "fp8", "hidden_size": 128, "intermediate_size": 128}, "hopper", "FP8"),
        ({"bias": True}, "torch", "biases"),
    ],
)
def test_the_layer_says_which_path_it_took(change, name, reason):
    options = {"hidden_size": 64, "intermediate_size": 32, "dtype": torch.bfloat16, **change}
    layer = overlap.MoE(num_experts=4, top_k=2, runtime=shared_runtime(), **options)
    layer(torch.randn(5, options["hidden_size"], device="cuda", dtype=options["dtype"]))
    assert layer.experts.path.name == name
    assert reason in layer.experts.path.reason
