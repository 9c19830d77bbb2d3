"""What the fused passes tell their kernels, carried out on a CPU, against float64."""

import pytest
import torch

from tests.experts.emulator import emulated_kernels
from tests.experts.problems import RANKS, Problem


@pytest.mark.parametrize("ranks", [(), *RANKS], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_the_launches_add_up_to_the_layer(seed, ranks):
    problem, frozen = Problem(seed, torch.bfloat16, ranks=ranks, device="cpu"), seed % 2
    exact = problem.exact()
    with emulated_kernels():
        ours = problem.run("auto", frozen=frozen)
    for number, pair in enumerate(zip(ours, exact[:3] + exact[3 + 2 * frozen :], strict=True)):
        assert (pair[0] - pair[1]).norm() < 0.02 * pair[1].norm(), number
