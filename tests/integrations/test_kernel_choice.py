"""Which kernels transformers' families get, and how a user learns of it."""

import copy
import importlib
import inspect
import re
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import overlap
from overlap.cuda import driver
from overlap.experts import Weights, choose
from overlap.integrations.hf.families import family_of
from overlap.runtime.sharding import expert_modules
from tests.integrations.families import TEXT, assert_close, stock
from tests.ranks import new_runtime, shared_runtime

MODELS = Path(transformers.__file__).parent / "models"
REGISTRY = [
    (path, name)
    for path in sorted(MODELS.glob("*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", path.read_text(), re.M)
]


class WithSizes:
    """A config whose defaults may leave the experts' sizes open."""

    def __init__(self, config):
        self.config = config

    def __getattr__(self, name):
        value = getattr(self.config, name)
        is_size = name.endswith(("_experts", "intermediate_size"))
        return 64 if is_size and not isinstance(value, int) else value


def built(kind, config, **more):
    """With those of the other arguments that this release of the class takes."""
    taken, given = inspect.signature(kind.__init__).parameters, {"layer_idx": 0, **more}
    return kind(config, **{name: value for name, value in given.items() if name in taken})


def default_experts(path, name):
    """With the first of the family's default configs that it accepts."""
    package = f"transformers.models.{path.parent.name}"
    kind, errors = getattr(importlib.import_module(f"{package}.{path.stem}"), name), []
    configs = importlib.import_module(f"{package}.{path.stem.replace('modeling', 'configuration')}")
    for _, config in inspect.getmembers(configs, inspect.isclass):
        if config.__module__ == configs.__name__:
            try:
                with torch.device("meta"):
                    return built(kind, WithSizes(config())).bfloat16()
            except (AttributeError, TypeError) as error:
                errors.append(error)
    raise AssertionError(errors)


def test_every_family_of_the_registry_gets_the_fused_kernels():
    assert len(REGISTRY) > 50
    slow = {}
    for path, name in REGISTRY:
        module = default_experts(path, name)
        family = family_of(module)
        tensors = [getattr(module, name) for name in family.names]
        tensors[:2] = [one.mT if family.transposed else one for one in tensors[:2]]
        kind = Weights(*tensors, activation=family.activation(module)).kind()
        with mock.patch.object(driver, "architecture", return_value="sm_90a"):
            chosen = choose(kind._replace(device=torch.device("cuda")), 8)
        if chosen.name != "hopper" and not kind.sizes[2] % 8:  # one default width is 1407
            slow[name] = chosen.reason
    assert slow == {}


def test_step3p7_which_clamps_after_its_activation():
    step = pytest.importorskip("transformers.models.step3p7.modeling_step3p7")
    sizes = SimpleNamespace(num_local_experts=4, hidden_size=16, moe_intermediate_size=8)
    vars(sizes).update(hidden_act="silu", swiglu_limits=[0.5], limit_after_act=True)
    sizes._experts_implementation = "eager"
    reference = built(step.Step3p7Experts, sizes, swiglu_limit=0.5)
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    ours = overlap.parallelize(copy.deepcopy(reference), shared_runtime(device="cpu"))
    inputs = torch.randn(9, 16), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    assert_close(ours(*inputs), reference(*inputs))
    assert "silu(limit=0.5, clamps_result=True)" in overlap.describe(ours)


def test_an_unknown_activation_still_runs():
    reference = stock("olmoe")
    for layer in reference.model.layers:
        layer.mlp.experts.act_fn = nn.Mish()
    model = overlap.parallelize(copy.deepcopy(reference), shared_runtime(device="cpu"))
    assert_close(model(TEXT).logits, reference(TEXT).logits)
    assert "activation the model's own" in overlap.describe(model)


def described():
    runtime = shared_runtime(device="cpu")
    model = overlap.fully_shard(overlap.parallelize(stock("gpt_oss"), runtime), runtime)
    before = overlap.describe(model)
    model(TEXT).logits.sum().backward()
    return before, overlap.describe(model)


def test_describe(pools):
    before, after = pools(2, "cpu").run(described)[0]
    assert after.splitlines() == [
        "model.layers.0.mlp.experts and model.layers.1.mlp.experts",
        "  8 experts, 4 on this rank: 32 x 16, float32, activation silu(limit=7.0, alpha=1.702, "
        "offset=1.0, interleaved=True), biases, transposed",
        "  ran on PyTorch's kernels, the slow path: the fused kernels need a GPU from sm_80 on",
    ]
    assert before == after.replace("ran on", "without autocast they will run on")
    assert "has no MoE layer" in overlap.describe(stock("olmoe"))


def test_describe_puts_layers_that_are_alike_together():
    runtime = shared_runtime(device="cpu")
    layers = nn.Sequential(*(overlap.MoE(8, size, 2, 1, runtime) for size in (8, 8, 16, 8)))
    names = [line for line in overlap.describe(layers).splitlines() if line[0] != " "]
    assert names == ["0.experts and 2 more like it, up to 3.experts", "2.experts"]


def test_a_fallback_on_a_gpu_warns_once(device):
    with new_runtime(device=device) as runtime, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for hidden in (16, 24):
            overlap.MoE(hidden, 8, 2, 1, runtime)(torch.ones(3, hidden, device=runtime.device))
    said = [str(one.message) for one in caught if "overlap.describe" in str(one.message)]
    assert len(said) == (device == "cuda") and all("slower: the fused" in one for one in said)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("offloaded", [False, True])
def test_the_fused_kernels_give_the_stock_experts_gradients(family, offloaded):
    """One block, so that no rounding changes the picks."""
    reference = stock(family).to("cuda", torch.bfloat16)
    model = overlap.parallelize(copy.deepcopy(reference), shared_runtime())
    x, grad = torch.randn(2, 3, 70, 32, device="cuda", dtype=torch.bfloat16)
    results = []
    for one in (model, reference):
        layer = one.model.layers[0]
        block = layer.feed_forward if family == "llama4_text" else layer.mlp
        with torch.autograd.graph.save_on_cpu(True) if offloaded else torch.enable_grad():
            y = block(x.requires_grad_())
        y = (y[0] if isinstance(y, tuple) else y).view_as(x)
        results.append([y, *torch.autograd.grad(y, [x, *block.experts.parameters()], grad)])
    for got, want in zip(*results, strict=True):
        assert (got - want).float().norm() < 0.03 * want.float().norm()
    assert expert_modules(model)[0]._overlap.path.name == "hopper"
