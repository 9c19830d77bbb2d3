"""`Runtime.dispatch` and `Runtime.combine`, with the user's own experts."""

import pytest
import torch

from overlap.errors import InputError
from tests.cases import Case
from tests.ranks import shared_runtime

CASES = [
    Case(tokens=(9, 30), dtype=torch.float32, picks=((0, 1), (3, -1), (-1, -1), (1, 2), (2, 2))),
    Case(tokens=(9, 30), dtype=torch.float32),
    Case(tokens=(4, 6), dtype=torch.float32, picks=((0, 1),)),
]


def scale_by_expert(settings, case):
    """Expert e multiplies the first 24 channels by e + 1, so the answer has a closed form."""
    runtime = shared_runtime(**settings)
    rank, local = runtime.rank, case.experts // runtime.world_size
    x, ids, weights, grad = (part.to(runtime.device) for part in case.inputs(rank))
    leaves = (x.requires_grad_(), weights.requires_grad_())

    got = runtime.dispatch(x, ids, weights, num_experts=case.experts)
    everyone = [case.inputs(other) for other in range(runtime.world_size)]
    mine = torch.cat([x[(ids // local == rank).any(1)] for x, ids, *_ in everyone])
    assert sorted(got.x.tolist()) == sorted(mine.tolist())
    assert ((got.topk_ids >= -1) & (got.topk_ids < local)).all()
    assert (got.topk_weights[got.topk_ids < 0] == 0).all()
    assert len(got.x) == 0 or got.x.data_ptr() != x.data_ptr()

    factors = ((got.topk_ids + rank * local + 1) * got.topk_weights).sum(1, keepdim=True)
    # A rank with no rows makes its result from nothing, as a loop over experts would.
    rows = got.x[:, :24] * factors if len(got.x) else x.new_zeros(0, 24)
    y = runtime.combine(rows, got)
    want = x[:, :24] * ((ids + 1) * weights).sum(1, keepdim=True)
    torch.testing.assert_close(y, want)
    torch.testing.assert_close(
        torch.autograd.grad(y, leaves, grad[:, :24]),
        torch.autograd.grad(want, leaves, grad[:, :24]),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("case", CASES)
def test_a_row_for_each_rank_and_the_sum_back(on_ranks, case):
    on_ranks(2, scale_by_expert, case)


@pytest.mark.parametrize("case", CASES)
def test_a_single_rank_behaves_alike(device, case):
    scale_by_expert({"device": device}, case)


def test_combine_checks_its_arguments():
    runtime = shared_runtime(device="cpu")
    got = runtime.dispatch(*Case(dtype=torch.float32).inputs(0)[:3], num_experts=4)
    with pytest.raises(InputError, match="brought 8 rows, but combine got 7"):
        runtime.combine(got.x[:7], got)
    with pytest.raises(InputError, match="this runtime's dispatch"):
        shared_runtime(device="cpu", mirror=4).combine(got.x, got)
