"""What the fused passes tell their kernels, carried out on a CPU, against float64."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.experts.emulator import emulated_kernels
from tests.experts.problems import FORMS, RANKS, Problem, assert_copies_change_no_bit


@pytest.mark.parametrize("ranks", [(), *RANKS], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_the_launches_add_up_to_the_layer(seed, ranks):
    problem, frozen = Problem(seed, torch.bfloat16, ranks=ranks, device="cpu"), seed % 2
    exact = problem.exact()
    with emulated_kernels():
        ours = problem.run("auto", frozen=frozen)
    for number, pair in enumerate(zip(ours, exact[:3] + exact[3 + 2 * frozen :], strict=True)):
        assert (pair[0] - pair[1]).norm() < 0.02 * pair[1].norm(), number


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("seed", "ranks"), [(2, ()), (3, (16, 8))], ids=str)
def test_so_they_do_for_other_forms_of_expert(seed, ranks, form):
    problem = Problem(seed, torch.bfloat16, ranks=ranks, device="cpu", form=FORMS[form])
    plain, exact = problem.run("torch"), problem.exact()
    with emulated_kernels():
        ours = problem.run("auto")
    for number, (got, other, want) in enumerate(zip(ours, plain, exact, strict=True)):
        # Rounding moves a few numbers across a clamp, where the gradient jumps.
        assert (got - want).norm() <= 2 * (other - want).norm() < 0.3 * want.norm(), number


def test_only_given_sizes_fix_the_loads():
    def third_expert_is_picked(**options):
        problems = (Problem(seed, torch.bfloat16, device="cpu", **options) for seed in range(8))
        return any((problem.ids == 2).any() for problem in problems)

    assert third_expert_is_picked() and not third_expert_is_picked(sizes=(40, 8, 8, 3, 2))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("form", [None, "gpt-oss"])
def test_copies_change_no_bit(form, kernels):
    problem = Problem(
        2, torch.bfloat16, device="cpu", form=FORMS.get(form), sizes=(30, 40, 24, 5, 2)
    )
    assert len(problem.bounds) > 2
    with emulated_kernels() if kernels == "auto" else nullcontext():
        assert_copies_change_no_bit(partial(problem.run, kernels))
