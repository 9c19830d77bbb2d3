"""The activations' formulas, and finding them in a model's own code."""

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

import overlap
from overlap import Activation
from overlap.errors import ConfigError, InputError
from overlap.experts import recognise
from overlap.experts.activation import OwnActivation
from tests.experts.problems import FORMS
from tests.ranks import shared_runtime


def gated(function):
    return lambda both: function(both[:, :24]) * both[:, 24:]


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("silu", Activation()),
        ("swish", Activation()),
        ("gelu", Activation("gelu")),
        ("gelu_python", Activation("gelu")),
        ("gelu_new", Activation("gelu_tanh")),
        ("gelu_pytorch_tanh", Activation("gelu_tanh")),
        ("quick_gelu", Activation(alpha=1.702)),
        ("relu", Activation("relu")),
        ("relu2", Activation("relu2")),
    ],
)
def test_transformers_activations_are_recognised(name, want):
    assert recognise(gated(ACT2FN[name]), 24, True) == want
    assert recognise(ACT2FN[name], 24, False) == want._replace(gated=False)


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"llama4"}))
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_so_is_every_formula_in_any_mode(form, dtype):
    want, before = FORMS[form].activation, torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        assert recognise(lambda x: want(x.to(dtype)), 24, want.gated) == want
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("caps", [(4, 25), (4, 0), (0, 25), (30, 1000)])
def test_softcaps_are_recognised(caps):
    def code(both):
        pairs = zip(both.float().chunk(2, 1), caps, strict=True)
        gate, up = ((x / cap).tanh() * cap if cap else x for x, cap in pairs)
        return gate * both[:, :24].float().sigmoid() * up

    assert recognise(code, 24, True) == Activation(gate_softcap=caps[0], up_softcap=caps[1])


def straight_through(x):
    return x + (x.clamp(max=7) - x).detach()


@pytest.mark.parametrize(
    "code",
    [
        gated(ACT2FN["mish"]),
        gated(ACT2FN["leaky_relu"]),
        gated(lambda gate: F.silu(4 * torch.tanh(gate / 4))),
        gated(lambda gate: 1.001 * F.silu(gate)),
        gated(lambda gate: F.silu(gate.clamp(max=500))),
        gated(lambda gate: F.dropout(F.silu(gate), 0.01)),
        gated(lambda gate: F.silu(gate) * (torch.arange(24) != 23)),
        gated(lambda gate: F.silu(gate) @ torch.eye(24, dtype=torch.bfloat16)),
        lambda both: F.silu(both[:, 24:]) * both[:, :24],
        lambda both: F.rms_norm(gated(F.silu)(both), [24]),
        lambda both: F.silu(straight_through(both[:, :24])) * both[:, 24:].clamp(-7, 7),
    ],
)
def test_what_differs_at_all_keeps_its_own_code(code):
    assert recognise(code, 24, True) == OwnActivation(code)


def test_a_layer_without_a_gate(device):
    runtime = shared_runtime(device=device)
    moe = overlap.MoE(16, 8, 1, 1, runtime, activation="relu2", bias=True, shared_experts=1)
    assert {name: list(p.shape) for name, p in moe.experts.named_parameters()} == {
        "up_proj": [1, 8, 16],
        "down_proj": [1, 16, 8],
        "up_proj_bias": [1, 8],
        "down_proj_bias": [1, 16],
    }
    x = torch.randn(5, 16, device=runtime.device)
    pairs = [
        (moe.experts.up_proj[0], moe.experts.down_proj[0]),
        (moe.shared_experts.up_proj, moe.shared_experts.down_proj),
    ]
    torch.testing.assert_close(moe(x), sum((x @ a.T).relu().square() @ b.T for a, b in pairs))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_formula_on_the_callers_weights(compiled):
    runtime, activation = shared_runtime(device="cpu"), Activation(limit=0.5, offset=1)
    x, first, down = torch.randn(5, 16), torch.randn(1, 16, 16), torch.randn(1, 16, 8)

    def call(x):
        picks = torch.zeros(5, 1, dtype=torch.long), torch.ones(5, 1)
        return runtime.experts(x, *picks, first, down, activation)

    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    gate, up = (x @ first[0].T).chunk(2, 1)
    want = (F.silu(gate.clamp(max=0.5)) * (up.clamp(-0.5, 0.5) + 1)) @ down[0].T
    torch.testing.assert_close(call(x), want)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        ("swish", "or give an overlap.Activation"),
        (F.silu, "or give an overlap.Activation"),
        (Activation("mish"), "function"),
        (Activation(limit=None), "limit must be a float, not None"),
        (Activation(limit=0), "limit must be positive"),
        (Activation(gated="no"), "gated must be a bool"),
        (Activation("gelu", alpha=2), "alpha is for silu"),
        (Activation("gelu", gate_softcap=2), "gate_softcap is for silu"),
        (Activation(up_softcap=-1), "softcap must be positive"),
        (Activation(limit=7, up_softcap=2), "limit cannot go with a softcap"),
        (Activation(gated=False, up_softcap=2), "need gated=True"),
        (Activation(gated=False, offset=1), "need gated=True"),
        (Activation(weights_input=True), "cannot go with biases"),
    ],
    ids=lambda value: getattr(value, "__name__", repr(value)),
)
def test_bad_ones_are_refused(activation, message):
    runtime, ones = shared_runtime(device="cpu"), torch.ones(1, 8, 8)
    with pytest.raises(ConfigError, match=message):
        overlap.MoE(8, 8, 2, 1, runtime, activation=activation, bias=True)
    with pytest.raises(InputError, match=message):
        runtime.experts(ones[0], ones[0].long(), ones[0], ones, ones, activation, down_bias=ones[0])
