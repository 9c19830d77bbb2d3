"""The fused kernels against float64, held to the error of PyTorch's own kernels."""

import random
from itertools import pairwise

import pytest
import torch

import overlap
from overlap.cuda import FRAME, Plan, Stream, driver
from overlap.experiments import reference
from overlap.experts import Batch, Shape, Split, Weights, choose
from overlap.fp8 import pack
from tests.ranks import shared_runtime

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

NAMES = ("output", "x", "routing", "gate_up", "down")


class Problem:
    """Random sizes, chunks and loads, with empty experts and missing picks. The first rows are
    the rank's own tokens, and the others have been received."""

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
        cuts, self.tokens = dice.choice([0, 1, 3]), dice.choice([0, rows // 3, rows // 2, rows])
        self.bounds, self.starts = (
            [0, *sorted(dice.choices(range(end + 1), k=cuts)), end]
            for end in (self.tokens, rows - self.tokens)
        )

    def split(self, tensor):
        return Split(*(part.clone() for part in tensor.tensor_split([self.tokens])))

    def run(self, kernels, sms=None, tile=256):
        ids, chunks, weights = self.split(self.ids), len(self.bounds) - 1, self.weights
        counts = [
            (torch.cat([ids.own[slice(*own)], ids.received[slice(*received)]]).flatten() + 1)
            .bincount(minlength=self.experts + 1)[1:]
            .tolist()
            for own, received in zip(pairwise(self.bounds), pairwise(self.starts), strict=True)
        ]
        picks, starts = list(map(sum, counts)), self.ids.new_tensor(self.starts)
        room = (len(ids.received), max(1, sum(picks)), max(1, *picks))
        batch = Batch(self.tokens, self.bounds, starts, *room, self.starts, counts)
        # Another rank's experts come first in the own tokens' ids, and stand in for "no pick".
        ids, sizes = ids._replace(own=ids.own.long() + 5), weights.down.shape
        shape = Shape(self.x.dtype, *sizes, self.top_k, 5, chunks, 1, True, len(self.x))
        stream = Stream(self.device, None, sms or driver.sm_count(self.device))
        path = choose(weights, self.top_k, kernels, fp8=self.fp8, tile=tile)
        assert path.name == ("hopper" if kernels == "auto" else "torch")
        if self.fp8:
            weights = weights._replace(quantized=path.quantize(weights.gate_up, weights.down))

        plans, wanted = (Plan(self.device), Plan(self.device)), (True, True, False, False)
        for chunk in range(chunks):
            path.forward.lower(plans[0], stream, shape, FRAME, chunk)
            path.backward.lower(plans[1], stream, shape, FRAME, chunk)
        path.backward.lower_weight_grads(plans[1], stream, shape, FRAME, wanted, 0.5)

        x, grad = (self.split(pack(rows) if self.fp8 else rows) for rows in (self.x, self.grad))
        out, *grads = (
            self.split(torch.full_like(like, torch.nan)) for like in (self.x, self.x, self.routing)
        )
        forward = path.forward(shape, weights, batch, x, ids, self.split(self.routing), out)
        plans[0].run(forward)
        backward = path.backward(shape, self.weights, batch, forward.saved, x, grad, *grads, wanted)
        plans[1].run(backward)
        return [*map(torch.cat, (out, *grads)), *backward.grads[:2]]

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
