"""The forward pass for decoding."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import overlap
from overlap.errors import ExchangeError, InputError
from overlap.experiments import reference
from overlap.experiments.bench.timing import captured
from overlap.experts import choose
from overlap.experts.few_tokens import FewTokensForward
from overlap.runtime import decoding, passes
from tests import cases
from tests.cases import Case
from tests.driver_stub import stubbed_driver
from tests.experts import problems
from tests.experts.problems import FORMS, Problem
from tests.ranks import new_runtime

PLAIN_FORMS = {name: form._replace(transposed=(False, False)) for name, form in FORMS.items()}


def output(problem, sms=None):
    def forward_only(*arguments, **options):
        backward = mock.Mock(return_value=mock.Mock(grads=[]))
        return replace(choose(*arguments, **options), forward=FewTokensForward, backward=backward)

    with mock.patch.object(problems, "choose", forward_only):
        return problem.run("auto", sms)[0]


@pytest.mark.parametrize(
    ("settings", "tokens", "grad", "kernel"),
    [
        ({}, 64, False, "gemv"),
        ({}, 65, False, "gemm"),
        ({}, 1, True, "gemm"),
        ({"mirror": 8, "transport": "peer"}, 8, False, "gemv"),
        ({"mirror": 8, "transport": "peer"}, 9, False, "gemm"),
    ],
    ids=str,
)
def test_it_takes_small_calls_without_gradients(settings, tokens, grad, kernel):
    with stubbed_driver() as stub, overlap.Runtime(device="cpu", **settings) as runtime:
        experts = overlap.MoE(256, 128, 32, 4, runtime, dtype=torch.bfloat16).experts
        x = torch.zeros(tokens, 256, dtype=torch.bfloat16)
        with torch.set_grad_enabled(grad):
            experts(x, torch.zeros(tokens, 4).long(), torch.zeros(tokens, 4))
    assert [name for name, *_ in stub.log if name.startswith("gem")] == [kernel] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "form"), [*((seed, None) for seed in range(16)), *enumerate(PLAIN_FORMS)]
)
def test_as_accurate_as_pytorch_and_repeatable(seed, form):
    dtype = torch.float16 if seed % 5 == 4 and not form else torch.bfloat16
    problem = Problem(seed, dtype, form=PLAIN_FORMS.get(form))
    ours = output(problem)
    theirs, exact = problem.run("torch")[0], problem.exact()[0]
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
    assert reference.worst_row(ours, exact) <= 1.5 * reference.worst_row(theirs, exact) < 0.1
    assert torch.equal(ours, output(problem, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [0, 1, 16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_one_ranks_single_plan_gives_the_bits_of_the_schedule(tokens, dtype):
    with new_runtime(device="cuda") as runtime, torch.no_grad():
        experts = overlap.MoE(264, 72, 8, 2, runtime, dtype=torch.bfloat16).experts
        x = torch.randn(tokens, 264, dtype=torch.bfloat16, device="cuda")
        weights, ids = torch.rand(tokens, 8, dtype=dtype, device="cuda").topk(2)
        ids[1:3, 0] = -1
        got = experts(x, ids.int(), weights)
        assert len(runtime.engine.programs) == 0
        with mock.patch.object(decoding, "takes", return_value=False):
            assert torch.equal(got, experts(x, ids, weights))
        want = reference.experts(x.float(), ids, weights.float(), experts.weights())
        assert (got - want).norm() <= 0.01 * want.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "bad"), [(1, 8), (13, -2), (13, 2**32)])
def test_a_graph_reports_a_bad_id_with_no_kernel_for_it(tokens, bad):
    with torch.no_grad(), overlap.Runtime(device="cuda", capacity_factor=1) as runtime:
        _, layer = (overlap.MoE(64, 64, 8, 4, runtime, dtype=torch.bfloat16) for _ in range(2))
        x = torch.randn(tokens, 64, device="cuda", dtype=torch.bfloat16)
        ids = torch.tensor([[7, 0, -1, 3]] * tokens, device="cuda")
        replay = captured(lambda: [layer.experts(x, ids, x[:, :4].float())], runtime)
        runtime.check()
        ids[-1, -1] = bad
        replay()
        message = f"in layer 1, expert id {min(bad, 2**31 - 1)} on rank 0"
        with pytest.raises(ExchangeError, match=message):
            runtime.check()


@pytest.mark.gpu
def test_it_refuses_a_bad_id_and_a_graph_that_has_no_capacity():
    with new_runtime(device="cuda") as runtime, torch.no_grad():
        experts = overlap.MoE(264, 72, 8, 2, runtime, dtype=torch.bfloat16).experts
        x = torch.randn(1, 264, dtype=torch.bfloat16, device="cuda")
        ids, weights = torch.tensor([[0, 7]], device="cuda"), x[:, :2]
        want = experts(x, ids, weights)
        with pytest.raises(InputError, match="8"):
            experts(x, ids + 1, weights)
        with (
            mock.patch.object(passes, "capturing", return_value=True),
            pytest.raises(InputError, match="capacity_factor"),
        ):
            experts(x, ids, weights)
        assert torch.equal(want, experts(x, ids, weights))


def decodes(settings):
    with new_runtime(**settings) as runtime:
        case = Case(tokens=(3, 0), experts=8, hidden=264, intermediate=72, bias=True).on(runtime)
        experts = cases.build(case, runtime).experts
        x, ids, weights, _ = (part.to(runtime.device) for part in case.inputs(runtime.rank))
        with torch.no_grad():
            few = experts(x, ids, weights)
        assert reference.worst_row(few, experts(x, ids, weights).detach()) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host"])
def test_on_ranks_of_which_one_has_no_token(pools, transport):
    pools(2, "cuda").run(decodes, {"device": "cuda", "transport": transport})
