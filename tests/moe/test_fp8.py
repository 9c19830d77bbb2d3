"""FP8 rows and FP8 experts, against a reference that only rounds to four bits."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch

import overlap
from overlap import fp8
from overlap.errors import ConfigError, ExchangeError, InputError
from overlap.experiments import reference
from overlap.experts import reference_fp8
from overlap.runtime.sharding import local
from tests import cases
from tests.cases import Case, matches
from tests.integrations.models import WRAPPERS
from tests.ranks import shared_runtime

FP8 = Case(expert_dtype="fp8")
CASES = {
    "plain": Case(),
    "ragged": Case(tokens=(0, 37), hidden=200, intermediate=136),
    "odd": Case(hidden=7, intermediate=5, bias=True, picks=((-1, -1), (2, -1), (1, 1))),
    "autocast": Case(dtype=torch.bfloat16, autocast=True, views=True),
}


@pytest.mark.parametrize("name", CASES)
def test_rows(on_ranks, name):
    on_ranks(2, matches, CASES[name], dispatch_dtype="fp8")


@pytest.mark.parametrize("name", CASES)
def test_experts(on_ranks, name):
    on_ranks(2, matches, replace(CASES[name], expert_dtype="fp8"))


def test_both_hops(on_ranks):
    case = Case(tokens=(9, 0, 20, 3), experts=8)
    on_ranks(4, matches, case, dispatch_dtype="fp8", ranks_per_node=2)


@pytest.mark.parametrize("mirror", [None, 2])
def test_it_makes_no_difference_where_rows_are_packed(device, mirror):
    results = []
    for travel in ("auto", "bf16"):
        runtime = shared_runtime(device=device, mirror=mirror, dispatch_dtype=travel)
        case = FP8.on(runtime)
        results.append(cases.forward(case, cases.build(case, runtime))())
        cases.assert_matches(results[-1], case, runtime)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_rounding_is_real_and_the_path_says_what_it_is():
    runtime = shared_runtime(device="cpu")
    case, layer = FP8.on(runtime), cases.build(FP8.on(runtime), runtime)
    exact = cases.expected(replace(case, expert_dtype="bf16"), runtime)
    for name, result in cases.forward(case, layer)().items():
        assert 0.02 < reference.worst_row(result, exact[name]) < 0.3
    assert "without its speed" in layer.experts.path.reason


def test_only_dispatches_shrink(device):
    sent = {}
    for travel in ("bf16", "fp8"):
        with overlap.Runtime(device=device, mirror=2, dispatch_dtype=travel) as runtime:
            x = torch.ones(10, 7168, dtype=torch.bfloat16, device=runtime.device).requires_grad_()
            ids = torch.ones(10, 1, dtype=torch.int64, device=runtime.device)
            got = runtime.dispatch(x, ids, ids.float(), num_experts=2)
            runtime.combine(got.x, got).sum().backward()
            sent[travel] = runtime.counters.bytes_sent["node"]
    assert sent["bf16"] - sent["fp8"] == 10 * 2 * (14336 - 7296)


def own_experts(settings):
    runtime = shared_runtime(**settings, dispatch_dtype="fp8")
    x, ids, weights, grad = (t.to(runtime.device) for t in Case().on(runtime).inputs(runtime.rank))
    x[3, 5], ids = torch.nan, ids[:, :1]
    got = runtime.dispatch(x.requires_grad_(), ids, weights[:, :1], num_experts=4)
    y = runtime.combine(got.x[:, :40], got)
    y.backward(grad[:, :40])
    torch.testing.assert_close(y, fp8.rounded(x.detach())[:, :40], rtol=0, atol=0, equal_nan=True)
    assert y.isnan().any(1).tolist() == [token == 3 for token in range(8)]
    assert torch.equal(x.grad[:, :40], fp8.rounded(grad[:, :40]))


def test_own_experts_get_rounded_rows_and_gradients(on_ranks, device):
    on_ranks(2, own_experts)
    own_experts({"device": device})


def different_widths():
    with overlap.Runtime(device="cpu", dispatch_dtype="fp8", timeout=20) as runtime:
        x, ids = torch.ones(1, 128 + 16 * runtime.rank), torch.zeros(1, 1, dtype=torch.int64)
        with pytest.raises(ExchangeError, match="out of step"):
            runtime.dispatch(x, ids, ids.float(), num_experts=2)


def test_widths_that_pack_alike_are_told_apart(pools):
    assert fp8.packed_width(128) == fp8.packed_width(144)
    pools(2, "cpu").run(different_widths)


def small_layer(runtime, seed=0):
    torch.manual_seed(seed)
    if runtime.device.type == "cuda":  # for the fused kernels
        return overlap.MoE(128, 128, 4, 2, runtime, expert_dtype="fp8", dtype=torch.bfloat16)
    return overlap.MoE(16, 8, 4, 2, runtime, expert_dtype=torch.float8_e4m3fn)


def counting():
    return mock.patch.object(
        reference_fp8, "_quantize_stacks", wraps=reference_fp8._quantize_stacks
    )


def weights_are_quantised_once_a_step(wrapper):
    runtime = shared_runtime(device="cpu")
    layer, fresh, x = small_layer(runtime), small_layer(runtime), torch.randn(12, 16)
    model = WRAPPERS[wrapper](layer, runtime)
    optimizer = torch.optim.AdamW(overlap.param_groups(model), lr=0.1)
    for _ in range(2):
        with counting() as quantize:
            before = model(x).detach()
            overlap.forward_backward(model, lambda x: model(x).square().sum(), x.chunk(3))
        assert quantize.call_count == 1
        optimizer.step()
    with torch.no_grad():
        model(x)
        getattr(model, "reshard", lambda: None)()
        local(layer.experts.down_proj)[:, 5] += 1  # which PyTorch's count of writes misses
    fresh = WRAPPERS[wrapper](fresh, runtime)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(model(x), fresh(x)) and not torch.equal(model(x), before)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_weights_are_quantised_once_a_step(pools, wrapper):
    pools(2, "cpu").run(weights_are_quantised_once_a_step, wrapper)


def one_row(layer):
    """A change that leaves the samples as they are."""
    change = torch.zeros_like(layer.experts.down_proj)
    change[:, 5] = 1
    change.view(-1)[:: change.shape[2] - 1] = 0
    return change


def step_a_copy(layer):
    weight = torch.nn.Parameter(layer.experts.down_proj.data)
    weight.grad = one_row(layer)
    torch.optim.SGD([weight], lr=1).step()


CHANGES = {
    "in place": lambda layer: layer.experts.down_proj.detach().add_(one_row(layer)),
    "through data": lambda layer: layer.experts.down_proj.data[:, 5].mul_(2),
    "an optimizer with its own parameters": step_a_copy,
    "load": lambda layer: layer.load_state_dict(small_layer(layer.experts.runtime, 1).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_never_go_stale(device, change):
    runtime = shared_runtime(device=device)
    layer, fresh = small_layer(runtime), small_layer(runtime)
    x = torch.randn(12, layer.experts.hidden_size).to(layer.experts.down_proj)
    with torch.inference_mode():
        before = layer(x)
    layer(x).sum().backward()
    CHANGES[change](layer)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x), fresh(x)) and not torch.equal(layer(x), before)
    assert torch.equal(copy.deepcopy(layer)(x), fresh(x))


def test_a_block_that_is_pruned_through_data_is_seen():
    layer = overlap.MoE(512, 128, 2, 2, shared_runtime(device="cpu"), expert_dtype="fp8")
    x = torch.randn(4, 512)
    for block in (slice(0, 128), slice(256, 384)):
        before = layer(x)
        layer.experts.gate_up_proj.data[1, :128, block] = 0
        assert not torch.equal(layer(x), before)


def test_a_teachers_pass_between_forward_and_backward(device):
    layer = small_layer(shared_runtime(device=device))
    x = torch.randn(12, layer.experts.hidden_size).to(layer.experts.down_proj).requires_grad_()
    (want,), y = torch.autograd.grad(layer(x).sum(), x), layer(x)
    layer.experts.down_proj.data.mul_(-2)
    with torch.no_grad():
        assert not torch.equal(layer(x), y)
    layer.experts.down_proj.data.div_(-2)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], want)


def test_backward_keeps_no_cast_copy_of_the_weights_and_a_copy_no_cache():
    layer, sizes = small_layer(shared_runtime(device="cpu")), []

    def keep(tensor):
        sizes.append(tensor.untyped_storage().nbytes() * (tensor.dtype == torch.bfloat16))
        return tensor

    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        layer(torch.randn(2, 16))
    assert 0 < max(sizes) < layer.experts.down_proj.numel()
    assert layer.experts._overlap.quantized._quantized
    assert not copy.deepcopy(layer).experts._overlap.quantized._quantized


def test_bad_settings_are_named():
    runtime = shared_runtime(device="cpu")
    with pytest.raises(ConfigError, match="expert_dtype: 'fp4' is not one of bf16, fp8"):
        overlap.MoE(16, 8, 4, 2, runtime, expert_dtype="fp4")
    with pytest.raises(InputError, match="FP8 takes rows of bf16, fp16 or fp32"):
        small_layer(runtime).double()(torch.zeros(1, 16, dtype=torch.float64))
