"""The fused kernels against float64, held to the error of PyTorch's own kernels."""

from functools import partial

import pytest
import torch

import overlap
from overlap.experiments import reference
from overlap.experts import Weights
from tests.experts.problems import FORMS, RANKS, Problem, assert_copies_change_no_bit
from tests.ranks import shared_runtime

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(24))
def test_as_accurate_as_pytorch_and_repeatable(seed, dtype):
    problem = Problem(seed, dtype)
    ours = problem.run("auto")
    problem.assert_as_accurate_as_pytorch(ours)
    for sms in (None, 2, 7):
        assert all(map(torch.equal, ours, problem.run("auto", sms)))
    assert all(map(torch.equal, ours, problem.run("auto", 6, tile=128)))


@pytest.mark.parametrize("ranks", RANKS, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_so_they_are_with_adapters(seed, ranks):
    problem = Problem(seed, torch.float16 if seed % 4 == 3 else torch.bfloat16, ranks=ranks)
    ours, theirs, exact = problem.run("auto"), problem.run("torch"), problem.exact()
    for number, (got, other, want) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (got - want).norm() <= 1.5 * (other - want).norm(), number
        assert reference.worst_row(got, want) < 0.1, number
    assert all(map(torch.equal, ours, problem.run("auto", 6, tile=128)))
    assert all(map(torch.equal, ours[:3] + ours[5:], problem.run("auto", 2, frozen=True)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(6))
def test_and_for_other_forms_of_expert(seed, form):
    ranks = RANKS[0] if seed >= 4 else ()
    problem = Problem(seed, torch.bfloat16, ranks=ranks, form=FORMS[form])
    ours, theirs, exact = problem.run("auto"), problem.run("torch"), problem.exact()
    for number, (got, other, want) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (got - want).norm() <= 1.5 * (other - want).norm() < 0.3 * want.norm(), number
    assert all(map(torch.equal, ours, problem.run("auto", 6, tile=128 if seed == 3 else 256)))


@pytest.mark.parametrize(
    ("kernels", "form", "fp8"),
    [
        ("auto", None, False),
        ("auto", "gpt-oss", False),
        ("auto", None, True),
        ("portable", "gpt-oss", False),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_copies_change_no_bit(seed, kernels, form, fp8):
    sizes = (700, 640, 384, 5, 2)
    problem = Problem(seed, torch.bfloat16, fp8, form=FORMS.get(form), sizes=sizes)
    assert_copies_change_no_bit(partial(problem.run, kernels))


@pytest.mark.parametrize("form", FORMS)
def test_no_activation_swallows_a_nan(form):
    problem = Problem(1, torch.bfloat16, form=FORMS[form])
    problem.ids[0], problem.x[0] = 0, torch.nan
    assert problem.run("auto")[0][0].isnan().all()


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
        ({"activation": "relu2"}, "hopper", "fused"),
        ({"expert_dtype": "fp8"}, "torch", "multiples of 128"),
        ({"expert_dtype": "fp8", "hidden_size": 128, "intermediate_size": 128}, "hopper", "FP8"),
        ({"bias": True}, "hopper", "fused"),
    ],
)
def test_the_layer_says_which_path_it_took(change, name, reason):
    options = {"hidden_size": 64, "intermediate_size": 32, "dtype": torch.bfloat16, **change}
    layer = overlap.MoE(num_experts=4, top_k=2, runtime=shared_runtime(), **options)
    layer(torch.randn(5, options["hidden_size"], device="cuda", dtype=options["dtype"]))
    assert layer.experts.path.name == name
    assert reason in layer.experts.path.reason
