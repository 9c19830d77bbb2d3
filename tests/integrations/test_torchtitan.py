"""torchtitan's own trainer on its small DeepSeek-V3, with and without `adapt_torchtitan`.

torchtitan has no CPU mode. So in both runs its device is a stub, and plain PyTorch stands in for
the few operations that a CPU lacks.
"""

import importlib.util
import json
import random
import sys
from contextlib import chdir
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule

import overlap
from overlap.errors import ConfigError
from overlap.patching import around
from tests.ranks import Pool


def real(test):
    absent = importlib.util.find_spec("torchtitan") is None
    return pytest.mark.slow(pytest.mark.skipif(absent, reason="needs torchtitan")(test))


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    """A made-up text and its tokenizer, where the recipe looks for them."""
    folder, draw = tmp_path_factory.mktemp("torchtitan"), random.Random(0)
    for name in ("c4_test", "tokenizer"):
        (folder / "tests/assets" / name).mkdir(parents=True)
    common, shares = [f"w{n}" for n in range(2000)], [1 / (n + 1) for n in range(2000)]
    texts = [" ".join(draw.choices(common, shares, k=draw.randint(5, 60))) for _ in range(400)]
    lines = [json.dumps({"text": text}) for text in texts]
    (folder / "tests/assets/c4_test/data.json").write_text("\n".join(lines))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    words = ["?", *special.values(), *common]
    model = {"type": "WordLevel", "unk_token": "?", "vocab": {w: n for n, w in enumerate(words)}}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    for name, content in (("tokenizer", tokenizer), ("tokenizer_config", special)):
        (folder / f"tests/assets/tokenizer/{name}.json").write_text(json.dumps(content))
    return folder


def plain_attention(q, k, v, starts, *_, scale=None, **__):
    document = torch.bucketize(torch.arange(len(q)), starts, right=True)
    mask = (document[:, None] == document).tril()
    heads = (part.transpose(0, 1).float() for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads, mask, scale=scale).transpose(0, 1).to(q.dtype)


def uneven_all_to_all(outputs, inputs, group):
    """gloo has it only for one tensor."""
    whole, sizes = torch.cat(outputs), [list(map(len, parts)) for parts in (outputs, inputs)]
    dist.all_to_all_single(whole, torch.cat(inputs), *sizes, group)
    for output, part in zip(outputs, whole.split(sizes[0]), strict=True):
        output.copy_(part)


def wide_addmm(total, a, b, dtype, *, out, **factors):
    return torch.addmm(total, a.to(dtype), b.to(dtype), out=out, **factors)


def with_plain_sums(original, module, factor):
    """gloo cannot scale as it sums."""
    original(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def stub_the_gpu():
    dist.all_to_all = uneven_all_to_all
    torch.library.impl("aten::mm.dtype", "cpu", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))
    torch.library.impl("aten::addmm.dtype_out", "cpu", wide_addmm)
    around(FSDPModule, "set_gradient_divide_factor", with_plain_sums)
    torch.compiler.set_stance("force_eager")
    from torchtitan.tools import utils

    gpu = mock.MagicMock()
    gpu.get_device_name.return_value, gpu.memory_stats.return_value = "CPU", {}
    gpu.get_device_properties.return_value = SimpleNamespace(total_memory=2**30)
    utils.device_type, utils.device_module = "cpu", gpu
    utils.get_local_device = lambda: torch.device("cpu")
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan.") and vars(module).get("device_type") == "cuda":
            module.device_type, module.device_module = "cpu", gpu
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import attention

    attention.varlen_attn, distributed.set_pg_timeouts = plain_attention, mock.Mock()


def recipe(steps=20, remat="default", lr=1e-4, **degrees):
    """With batches this small, the recipe's own rate of 8e-4 magnifies any change of rounding."""
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed.activation_remat import FullActivationRematConfig
    from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

    config = deepseek_v3_debugmodel(32, parallelism=ParallelismConfig(**degrees))
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = steps, 64
    config.debug.seed, config.training.disable_cuda_graphs = 0, True
    config.optim.optimizer.optimizers[0].lr = lr
    if remat == "full":
        config.activation_remat = FullActivationRematConfig()
    return config


def curve(config):
    """Each step's loss, gradient norm and the norm of the experts' gradients; their runtimes.

    Adam would hide a wrong factor in the experts' gradients, and they add little to the whole norm.
    """
    trainer, logged = config.build(), []
    log, (model,) = trainer.metrics_processor.log, trainer.engine.model_parts
    experts = [p for name, p in model.named_parameters() if "routed_experts" in name]

    def note(step, loss, worst, norm, *args, **kwargs):
        squares = sum(parameter.grad.to_local().square().sum() for parameter in experts)
        dist.all_reduce(squares)
        logged.append((float(loss), float(norm), float(squares.sqrt())))
        log(step, loss, worst, norm, *args, **kwargs)

    trainer.metrics_processor.log = note
    trainer.train()
    trainer.close()
    return torch.tensor(logged), [m.runtime for m in model.modules() if hasattr(m, "runtime")]


def train(folder, adapts, options):
    stub_the_gpu()
    with chdir(folder):
        config = recipe(**options)
        logged, runtimes = curve(overlap.adapt_torchtitan(config, chunks=2) if adapts else config)
    assert len(runtimes) == 5 * adapts and len(set(runtimes)) == adapts
    for runtime in set(runtimes):
        assert runtime.ep_size == options.get("expert_parallel_degree", 1)
        assert runtime.engine.calls >= 5 * len(logged)
        runtime.close()
    return logged


def on_new_ranks(size, function, *args):
    """A process can make only one of torchtitan's trainers."""
    pool = Pool(size, "cpu")
    try:
        return pool.run(function, *args)[0]
    finally:
        pool.stop()


def both_curves(folder, options):
    return [on_new_ranks(4, train, folder, adapts, options) for adapts in (True, False)]


def assert_same_curve(got, want):
    loss, norm, experts = (got / want - 1).abs().amax(0).tolist()
    print(f"losses {want[0, 0]:.3f} to {want[-1, 0]:.3f}: {loss=:.1e}, {norm=:.1e}, {experts=:.1e}")
    assert loss < 2e-3 and norm < 1e-2 and experts < 5e-2


@real
@pytest.mark.timeout(1800)
def test_twenty_steps_have_torchtitans_own_curve(assets):
    got, want = both_curves(assets, {"expert_parallel_degree": 4})
    assert len(want) == 20 and want[-1, 0] < 0.9 * want[0, 0]
    assert_same_curve(got, want)


@real
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "options",
    [
        {"expert_parallel_degree": 2, "remat": "full"},
        {"expert_parallel_degree": 4, "tensor_parallel_degree": 2},
        {},
    ],
    ids=["copies and recomputation", "tensor parallelism", "no expert parallelism"],
)
def test_other_layouts(assets, options):
    assert_same_curve(*both_curves(assets, {"steps": 3, **options}))


def train_on_deep_ep(folder, options):
    overlap.deep_ep.install()
    stub_the_gpu()
    from torchtitan.config.transform import TokenDispatcherTransform, apply_transforms
    from torchtitan.distributed.deepep import deepep
    from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher

    for name in ("dispatch", "combine"):  # torchtitan registers them for GPUs alone
        deepep._lib.impl(name, getattr(deepep, f"_{name}_op_impl"), "CPU")
    transform = TokenDispatcherTransform(
        dispatcher=DeepEPTokenDispatcher, num_max_tokens_per_rank=64
    )
    with chdir(folder):
        logged, _ = curve(apply_transforms(recipe(**options), [transform]))
    with overlap.deep_ep.connect(deepep._buffer.group) as runtime:
        assert runtime.engine.calls == 5 * len(logged)
    return logged


@real
@pytest.mark.timeout(900)
def test_torchtitans_deepep_dispatcher_runs_on_ours(assets):
    options = {"steps": 3, "expert_parallel_degree": 2}
    got = on_new_ranks(2, train_on_deep_ep, assets, options)
    assert_same_curve(got, on_new_ranks(2, train, assets, False, options))


def refusals():
    stub_the_gpu()
    from torchtitan.models.common.activation import ClampedSwiGLU
    from torchtitan.models.common.moe import RoutedExperts

    config = recipe()
    config.training = replace(config.training, disable_cuda_graphs=False)
    adapted = overlap.adapt_torchtitan(config)
    assert adapted.training.disable_cuda_graphs and not config.training.disable_cuda_graphs
    with pytest.raises(ConfigError, match="adapted already"):
        overlap.adapt_torchtitan(adapted)
    next(config.model.traverse(RoutedExperts.Config))[1].activation_fn = ClampedSwiGLU.Config()
    with pytest.raises(ConfigError, match=r"activation_fn is ClampedSwiGLU\.Config"):
        overlap.adapt_torchtitan(config)


@real
def test_what_is_not_supported_is_named():
    on_new_ranks(1, refusals)


def test_a_missing_package_and_a_wrong_setting_are_named():
    with mock.patch.dict(sys.modules, {"torchtitan.config.transform": None}):
        with pytest.raises(ConfigError, match="needs torchtitan"):
            overlap.adapt_torchtitan(None)
        with pytest.raises(ConfigError, match="did you mean comm_sms"):
            overlap.adapt_torchtitan(None, com_sms=8)
