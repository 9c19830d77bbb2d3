"""PEFT's LoRA on converted models, against stock PEFT on the joined batch."""

import copy

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import overlap
from overlap.errors import ConfigError
from overlap.integrations.wrapped import unwrap
from overlap.runtime.sharding import Sharded, expert_modules, local
from tests.experts.emulator import emulated_kernels
from tests.integrations.families import TEXT, assert_close, mine, stock
from tests.integrations.models import WRAPPERS, gradients, weights
from tests.ranks import new_runtime, shared_runtime

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS = {
    "dense": {"target_modules": ["q_proj", "v_proj"]},
    "seven": {"target_modules": SEVEN},
    "all": {"target_modules": "all-linear"},
    "both": {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]},
    "experts": {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    },
    "first": {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]},
    "second": {"target_modules": [], "target_parameters": ["experts.down_proj"]},
}


def config(targets, **options):
    options = {"r": 3, "lora_alpha": 2, "init_lora_weights": False, **TARGETS[targets], **options}
    return peft.LoraConfig(**options)


def adapted(family, targets, runtime=None, dtype=torch.float32, **options):
    model = stock(family).to(dtype)
    model = overlap.parallelize(model, runtime) if runtime else model
    return peft.get_peft_model(model, config(targets, **options))


def flat(tensors):
    """In PEFT's shapes."""
    return {name: t.flatten(1) if ".lora_B." in name else t for name, t in tensors.items()}


def step(model, optimizer, text):
    optimizer.zero_grad()
    model(text, labels=text).loss.backward()
    optimizer.step()


def trains_like_stock(settings, folder, family, targets, wrapper):
    runtime = shared_runtime(**settings)
    reference = adapted(family, targets)
    model = WRAPPERS[wrapper](adapted(family, targets, runtime), runtime)
    for one, text in ((reference, TEXT), (model, mine(TEXT, runtime))):
        optimizer = torch.optim.SGD(overlap.param_groups(one), lr=0.1)
        step(one, optimizer, text)
        step(one, optimizer, text)
    assert_close(flat(gradients(model)), gradients(reference))
    on_experts = [
        p for m in expert_modules(model) for n, p in m.named_parameters() if "lora_" in n
    ]  # fmt: skip
    assert bool(on_experts) == (targets != "dense")
    assert all(local(p).numel() * runtime.ep_size <= p.numel() for p in on_experts)

    overlap.save_pretrained(model, folder)
    want = reference(TEXT).logits
    assert_close(peft.PeftModel.from_pretrained(stock(family), folder)(TEXT).logits, want)
    for lazily in (False, True):
        base = overlap.parallelize(stock(family), runtime)
        reopened = peft.PeftModel.from_pretrained(base, folder, low_cpu_mem_usage=lazily)
        assert_close(reopened(mine(TEXT, runtime)).logits, mine(want, runtime))


@pytest.mark.parametrize(
    ("ranks", "ep_size", "family", "targets", "wrapper"),
    [
        (2, 2, "qwen3_moe", "dense", "ddp"),
        (2, 2, "qwen3_moe", "dense", "fsdp"),
        (2, 2, "qwen3_moe", "seven", "ddp"),
        (2, 2, "mixtral", "all", "fsdp"),
        (2, 2, "gpt_oss", "both", "ddp"),
        (2, 2, "llama4_text", "experts", "ddp"),
        (2, 2, "granitemoe", "second", "fsdp"),
        (4, 2, "deepseek_v3", "first", "ddp"),
        (4, 2, "qwen3_moe", "both", "fsdp"),
        pytest.param(4, 2, "qwen3_moe", "both", "ddp", marks=pytest.mark.quick(device="cuda")),
    ],
)
def test_it_trains_like_stock_peft_which_opens_what_it_saves(
    pools, device, tmp_path, ranks, ep_size, family, targets, wrapper
):
    settings = {"device": device, "ep_size": ep_size}
    pools(ranks, device).run(trains_like_stock, settings, tmp_path, family, targets, wrapper)


def test_on_one_rank_too(device, tmp_path):
    trains_like_stock({"device": device}, tmp_path, "qwen3_moe", "all", "ddp")


def loads_through_transformers(folder, want):
    runtime = shared_runtime(device="cpu")
    model = overlap.parallelize(stock("qwen3_moe"), runtime)
    for name, trainable in (("frozen", False), ("trained", True)):
        model.load_adapter(folder, name, is_trainable=trainable)
        model.set_adapter(name)
        assert_close(model(mine(TEXT, runtime)).logits, mine(want, runtime))
    factors = [p for m in expert_modules(model) for n, p in m.named_parameters() if "lora_" in n]
    assert factors and all(2 * local(p).numel() == p.numel() for p in factors)


def test_transformers_own_load_adapter(pools, tmp_path):
    reference = adapted("qwen3_moe", "both")
    reference.save_pretrained(tmp_path)
    pools(2, "cpu").run(loads_through_transformers, str(tmp_path), reference(TEXT).logits.detach())


class Sizes(TorchDispatchMode):
    """The shapes of all new tensors."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.seen.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("converted", [True, False])
def test_no_tensor_of_the_weights_size_is_made_as_in_stock_peft(converted):
    model = adapted("qwen3_moe", "both", shared_runtime(device="cpu") if converted else None)
    with Sizes() as sizes:
        model(TEXT, labels=TEXT).loss.backward()
    assert bool(sizes.seen & {(8, 32, 32), (8, 32, 16), (8, 16, 32)}) != converted
    for experts in expert_modules(model):
        assert experts.get_base_layer().down_proj.grad is None
        assert Sharded.on(experts).path.name == "torch"


def switches_adapters(family, wrapper, ep_size):
    runtime = shared_runtime(device="cpu", ep_size=ep_size)
    reference, model = adapted(family, "both"), adapted(family, "both", runtime)
    for one in (reference, model):
        torch.manual_seed(1)
        one.add_adapter("other", config("both", r=2, use_rslora=True))
    model = unwrap(WRAPPERS[wrapper](model, runtime))
    seen = []

    @torch.no_grad()
    def compare(ours=model, theirs=reference):
        seen.append(theirs(TEXT).logits)
        assert_close(ours(mine(TEXT, runtime)).logits, mine(seen[-1], runtime))

    compare()
    with reference.disable_adapter(), model.disable_adapter():
        compare()
    for active in ("other", ["default", "other"]):
        reference.base_model.set_adapter(active)
        model.base_model.set_adapter(active)
        compare()
    assert not any(torch.allclose(seen[i], seen[j]) for i in range(4) for j in range(i))
    for safely in (False, True):
        model.merge_adapter(safe_merge=safely)
        compare()
        model.unmerge_adapter()
        compare()
    if wrapper == "ddp":
        compare(copy.deepcopy(model))
        compare(model.merge_and_unload())


@pytest.mark.parametrize(
    ("ranks", "family", "wrapper"),
    [(2, "gpt_oss", "ddp"), (2, "llama4_text", "ddp"), (4, "qwen3_moe", "fsdp")],
)
def test_adapters_are_switched_added_up_and_merged(pools, ranks, family, wrapper):
    pools(ranks, "cpu").run(switches_adapters, family, wrapper, 2)


def generates():
    runtime, options = shared_runtime(device="cpu"), {"max_new_tokens": 2, "do_sample": False}
    model = overlap.fully_shard(adapted("qwen3_moe", "both", runtime), runtime)
    want = mine(adapted("qwen3_moe", "both").generate(TEXT, **options), runtime)
    assert model.generate(mine(TEXT, runtime), **options).tolist() == want.tolist()
    with overlap.join(model):
        if runtime.rank == 0:
            assert model.generate(mine(TEXT, runtime), **options).tolist() == want.tolist()
    model(TEXT, labels=TEXT).loss.backward()


def test_a_sharded_model_generates(pools):
    pools(2, "cpu").run(generates)


def test_from_pretrained_says_how_to_open_adapters(tmp_path):
    config("both", base_model_name_or_path="base").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"PeftModel\.from_pretrained.*'base'"):
        overlap.from_pretrained(tmp_path, shared_runtime(device="cpu"))


def refuses_an_unsafe_merge():
    runtime = shared_runtime(device="cpu")
    model = adapted("qwen3_moe", "second", runtime)
    before = weights(model)
    if runtime.rank == 1:
        local(expert_modules(model)[0].lora_B["default"].weight.data).fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs"):
        model.merge_adapter(safe_merge=True)
    after = {name: value for name, value in weights(model).items() if "lora_" not in name}
    assert_close(after, {name: before[name] for name in after})


def test_a_safe_merge_fails_on_every_rank_and_changes_nothing(pools):
    pools(2, "cpu").run(refuses_an_unsafe_merge)


def in_bf16(settings, wrapper):
    runtime = shared_runtime(**settings)
    reference = adapted("qwen3_moe", "both", dtype=torch.bfloat16).float()
    model = WRAPPERS[wrapper](adapted("qwen3_moe", "both", runtime, torch.bfloat16), runtime)
    reference(TEXT, labels=TEXT).loss.backward()
    model(mine(TEXT, runtime), labels=mine(TEXT, runtime)).loss.backward()
    got, want = (
        torch.cat([grad.flatten() for grad in gradients(one).values()])
        for one in (model, reference)
    )
    assert got.dtype == torch.float32
    assert (got - want).norm() < 0.2 * want.norm()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_adapters_in_fp32_train_on_weights_in_bf16(pools, device, wrapper):
    pools(2, device).run(in_bf16, {"device": device}, wrapper)


@pytest.mark.parametrize("targets", ["both", "second"])
def test_the_fused_passes_give_the_pytorch_paths_gradients(targets):
    def grads(runtime, path):
        model = adapted("qwen3_moe", targets, runtime, torch.bfloat16)
        experts = expert_modules(model)[0]
        x = torch.randn(40, 32, generator=torch.manual_seed(0)).bfloat16().requires_grad_()
        experts(x, *x.detach()[:, :8].softmax(1).topk(2)[::-1]).square().sum().backward()
        assert Sharded.on(experts).path.name == path
        return [x.grad, *gradients(model).values()]

    with emulated_kernels(), new_runtime(device="cpu") as runtime:
        fused = grads(runtime, "hopper")
    for got, want in zip(fused, grads(shared_runtime(device="cpu"), "torch"), strict=True):
        assert (got - want).norm() < 0.03 * want.norm()


def resumed(folder, wrapper, first):
    runtime = shared_runtime(device="cpu")
    model = WRAPPERS[wrapper](adapted("qwen3_moe", "both", runtime), runtime)
    optimizer = torch.optim.SGD(overlap.param_groups(model), lr=0.1, momentum=0.9)
    if not first:
        overlap.load_checkpoint(folder, model, optimizer)
    step(model, optimizer, mine(TEXT, runtime))
    overlap.save_checkpoint(folder, model, optimizer)
    return flat(weights(model))


def test_a_checkpoint_goes_between_one_rank_and_several(pools, tmp_path):
    resumed(tmp_path, "ddp", True)
    pools(2, "cpu").run(resumed, tmp_path, "fsdp", False)
    pools(4, "cpu").run(resumed, tmp_path, "ddp", False)
    reference = adapted("qwen3_moe", "both")
    optimizer = torch.optim.SGD(overlap.param_groups(reference), lr=0.1, momentum=0.9)
    for _ in range(4):
        step(reference, optimizer, TEXT)
    assert_close(resumed(tmp_path, "ddp", False), weights(reference))


def saves_itself(folder):
    runtime = shared_runtime(device="cpu")
    model, want = adapted("qwen3_moe", "seven", runtime), adapted("qwen3_moe", "seven")(TEXT).logits
    model.save_pretrained(folder / "plain")
    state = model.state_dict()
    model.save_pretrained(folder / "given", state_dict=state, is_main_process=runtime.rank == 0)
    torch.distributed.barrier()
    for name in ("plain", "given"):
        reopened = peft.PeftModel.from_pretrained(stock("qwen3_moe"), folder / name)
        assert_close(reopened(TEXT).logits, want)

    whole = adapted("qwen3_moe", "dense", runtime, modules_to_save=["experts"])
    overlap.save_pretrained(overlap.replicate(whole, runtime), folder / "whole")
    saved = peft.load_peft_weights(str(folder / "whole"), device="cpu")
    assert [len(value) for name, value in saved.items() if "down_proj" in name] == [8, 8]


def test_the_model_saves_itself_and_experts_can_be_saved_whole(pools, tmp_path):
    pools(2, "cpu").run(saves_itself, tmp_path)


def refusals():
    runtime = shared_runtime(device="cpu")
    with pytest.raises(ConfigError, match="not down_proj_bias"):
        adapted("gpt_oss", "second", runtime, target_parameters=["experts.down_proj_bias"])
    layer = torch.nn.Sequential(overlap.MoE(16, 8, 4, 2, runtime))
    with pytest.raises(ConfigError, match="needs a transformers model"):
        overlap.replicate(peft.get_peft_model(layer, config("second")), runtime)
    with pytest.raises(ConfigError, match="before get_peft_model"):
        overlap.parallelize(adapted("qwen3_moe", "second"), runtime)
    with new_runtime(device="cpu", spare_experts=1) as levelled:
        adapted("qwen3_moe", "dense", levelled)
        with pytest.raises(ConfigError, match="spare_experts cannot copy experts that have LoRA"):
            adapted("qwen3_moe", "second", levelled)


def test_what_cannot_be_adapted_is_named(pools):
    pools(2, "cpu").run(refusals)
