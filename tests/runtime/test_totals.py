"""Weight gradients that are added straight into `.grad`."""

from unittest import mock

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from overlap.runtime import function, totals
from overlap.runtime.sharding import local
from tests import cases
from tests.cases import Case
from tests.driver_stub import stubbed_driver
from tests.ranks import new_runtime, shared_runtime

CASE = Case(tokens=(70, 9), hidden=128, intermediate=128, picks=((0, 1), (3, -1), (1, 0)))


class Steps:
    """Expert 2 gets no pick."""

    def __init__(self, settings, case=CASE):
        self.runtime = shared_runtime(**settings)
        self.case = case.on(self.runtime)
        self.experts = cases.build(self.case, self.runtime).experts
        self.parameters = list(self.experts.parameters())

    def loss(self, scale=1):
        x, ids, weights, grad = (
            t.to(self.runtime.device) for t in self.case.inputs(self.runtime.rank)
        )
        with torch.autocast(x.device.type, self.case.dtype, enabled=self.case.autocast):
            return (self.experts(x * scale, ids, weights) * grad).sum()

    def run(self, backward=torch.Tensor.backward):
        """Three backward passes. Gives the gradients, and how many were added in place."""
        found = []

        def note(*arguments):
            found.append(totals.total_of(*arguments))
            return found[-1]

        self.experts.zero_grad()
        with mock.patch.object(function, "total_of", note):
            for scale in (1, 0.7, -2):
                backward(self.loss(scale))
        grads = [p.grad if p.grad is None else local(p.grad).clone() for p in self.parameters]
        return grads, sum(one is not None for one in found)


def as_autograd_would(settings, case):
    steps = Steps(settings, case)
    got, added = steps.run()
    want, none = steps.run(lambda loss: loss.backward(inputs=steps.parameters))
    assert (added, none) == (4, 0)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("change", [{}, {"dtype": torch.float16}, {"expert_dtype": "fp8"}], ids=str)
def test_the_sums_have_autograds_bits(device, change):
    as_autograd_would({"device": device}, Case(**{**vars(CASE), **change}))


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("turned", [False, True])
def test_the_kernels_add_only_to_a_gradient_that_lies_as_its_weight_does(turned):
    matrices = [torch.zeros(2, *shape, dtype=torch.bfloat16) for shape in ((128, 256), (256, 64))]
    weights = [torch.nn.Parameter(m.mT.contiguous().mT if turned else m) for m in matrices]
    for weight, matrix in zip(weights, matrices, strict=True):
        weight.grad = matrix.clone()
    x = torch.zeros(300, 256, dtype=torch.bfloat16)
    with stubbed_driver() as stub, new_runtime(device="cpu") as runtime:
        runtime.experts(x, x[:, :1].long(), x[:, :1], *weights).sum().backward()
    adds = [arguments.adds for name, _, arguments in stub.log if name == "gemm" and arguments.m]
    assert adds == [not turned] * 2


def test_on_ranks(pools, device):
    pools(2, device).run(as_autograd_would, {"device": device, "transport": "peer"}, CASE)


def what_autograd_gets():
    steps, got = Steps({"device": "cpu", "transport": "peer"}), []
    steps.loss().backward()
    loss = steps.loss()
    for parameter in steps.parameters:
        get_gradient_edge(parameter).node.register_prehook(got.extend)
    loss.backward()
    return [one is None for one in got]


def test_on_ranks_autograd_gets_no_zeros_to_add(pools):
    assert pools(2, "cpu").run(what_autograd_gets) == [[True, True]] * 2


def test_autograd_grad_leaves_the_totals_alone(device):
    steps = Steps({"device": device})
    steps.loss().backward()
    before = [parameter.grad.clone() for parameter in steps.parameters]
    grads = torch.autograd.grad(steps.loss(), steps.parameters)
    torch.testing.assert_close(
        [grads, [p.grad for p in steps.parameters]], [before] * 2, rtol=0, atol=0
    )


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_sees_every_gradient(kind):
    steps, seen = Steps({"device": "cpu"}), []
    getattr(steps.parameters[0], kind)(seen.append)
    assert steps.run()[1] == 2 and len(seen) == 3 and None not in seen


def test_weights_that_are_cast_get_theirs_from_autograd():
    case = Case(**{**vars(CASE), "autocast": True, "dtype": torch.bfloat16})
    grads, added = Steps({"device": "cpu"}, case).run()
    assert added == 0 and grads[0].dtype == torch.float32
