"""The router's kernel against its reference."""

import pytest
import torch

import overlap
from overlap.router import Rule, can_fuse, route, route_fused
from tests.ranks import shared_runtime

pytestmark = pytest.mark.gpu

PLAIN = Rule(8, False, True, 1.0, 1, 1, 2)
RULES = {
    "plain": (PLAIN, 128),
    "one expert": (PLAIN._replace(top_k=1, renormalize=False), 1),
    "all of few": (PLAIN._replace(top_k=5, renormalize=False, scale=0.5), 5),
    "deepseek": (Rule(8, True, True, 2.5, 8, 4, 2), 256),
    "small groups": (Rule(3, False, False, 1.0, 70, 3, 5), 140),
    "the most": (Rule(32, True, True, 1.0, 4096, 40, 1), 4096),
}


def inputs(tokens, experts, dtype):
    """No two logits of a token are equal, so that the picks are unambiguous."""
    torch.manual_seed(experts)
    ranks = torch.rand(tokens, experts, device="cuda").argsort().float()
    logits = (ranks - experts / 2) * min(1 / 32, 8 / experts)
    logits += torch.rand_like(logits) / experts / 64 * (dtype == torch.float32)
    mask = torch.rand(tokens, device="cuda") > 0.2
    return logits.to(dtype).requires_grad_(), torch.rand(experts, device="cuda") / 7, mask


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("tokens", [0, 1, 5003])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_picks_and_gradients(name, tokens, dtype):
    rule, experts = RULES[name]
    logits, bias, mask = inputs(tokens, experts, dtype)
    for extras in ((bias, mask), (None, None))[: 1 if experts > 256 else 2]:
        assert can_fuse(rule, logits, *extras)
        got, want = (function(rule, logits, *extras) for function in (route_fused, route))
        same = (got.ids == want.ids).all(1)  # the last bit of a score can decide a near tie
        assert same.sum() >= 0.99 * tokens
        assert torch.equal(got.load, got.ids[got.ids >= 0].bincount(minlength=experts))
        torch.testing.assert_close(got.scores, want.scores)
        torch.testing.assert_close(got.weights[same], want.weights[same])
        given = torch.randn_like(want.weights), torch.randn_like(want.scores)
        for parts in (slice(0, 1), slice(1, 2), slice(0, 2)):
            ours, theirs = (
                torch.autograd.grad(picks[1:3][parts], logits, given[parts], retain_graph=True)[0]
                for picks in (got, want)
            )
            torch.testing.assert_close(ours[same], theirs[same])


def test_ties_go_to_the_lowest_ids_and_nan_stays_in_its_row():
    logits = torch.zeros(3, 64, device="cuda")
    logits[1, 40], logits[2, :60] = torch.nan, -torch.inf
    picks = route_fused(PLAIN, logits, None, None)
    assert picks.ids.tolist() == [list(range(8)), list(range(8)), [60, 61, 62, 63, 0, 1, 2, 3]]
    assert picks.weights.isnan().any(1).tolist() == [False, True, False]


def test_a_second_derivative():
    logits, _, mask = inputs(50, 128, torch.float32)

    def curvature(function):
        loss = function(PLAIN, logits, None, mask).weights.square().sum()
        (slope,) = torch.autograd.grad(loss, logits, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), logits)

    torch.testing.assert_close(curvature(route_fused), curvature(route))


@pytest.mark.parametrize(("kernels", "fused"), [("auto", True), ("torch", False)])
def test_the_layer_uses_it(kernels, fused):
    router = overlap.MoE(64, 32, 8, 2, shared_runtime(kernels=kernels)).router
    _, weights = router(torch.randn(5, 64, device="cuda"))
    assert ("Route" in weights.grad_fn.name()) == fused
