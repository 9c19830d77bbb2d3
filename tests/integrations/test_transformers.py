"""Converted models against the unmodified ones, on the joined batch."""

import copy
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers

import overlap
from overlap.errors import ConfigError
from overlap.integrations.wrapped import unwrap
from overlap.runtime.sharding import expert_modules, local
from tests.integrations.families import FAMILIES, TEXT, assert_close, mine, stock
from tests.integrations.models import WRAPPERS, gradients, weights
from tests.ranks import shared_runtime


def matches_stock(settings, family, wrapper, checkpointing=None):
    runtime = shared_runtime(**settings)
    reference = stock(family)
    model = overlap.parallelize(copy.deepcopy(reference), runtime)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    model = WRAPPERS[wrapper](model, runtime)
    assert list(unwrap(model).state_dict()) == list(reference.state_dict())
    for module in expert_modules(model):
        assert local(module.down_proj).numel() * runtime.ep_size <= module.down_proj.numel()

    want, got = reference(TEXT, labels=TEXT), model(mine(TEXT, runtime), labels=mine(TEXT, runtime))
    want.loss.backward()
    got.loss.backward()
    assert_close(got.logits, mine(want.logits, runtime))
    assert_close(
        torch.tensor(runtime.engine.group.gather(got.loss.item(), "test")).mean(), want.loss
    )
    assert_close(gradients(model), gradients(reference))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("size", "wrapper"), [(2, "ddp"), (4, "ddp"), (4, "fsdp")])
@pytest.mark.quick(size=2)
def test_logits_loss_and_gradients(pools, device, size, wrapper, family):
    settings = {"device": device, "ep_size": 2 if wrapper == "fsdp" else size}
    pools(size, device).run(matches_stock, settings, family, wrapper)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_single_process(device, family):
    matches_stock({"device": device}, family, "ddp")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_gradient_checkpointing(pools, wrapper, reentrant):
    pools(2, "cpu").run(
        matches_stock, {"device": "cpu"}, "mixtral", wrapper, {"use_reentrant": reentrant}
    )


def auxiliary_loss_and_generate():
    runtime = shared_runtime(device="cpu")
    reference = stock("mixtral").eval()
    model, text = overlap.parallelize(copy.deepcopy(reference), runtime), mine(TEXT, runtime)
    assert_close(*(each(text, output_router_logits=True).aux_loss for each in (model, reference)))
    options = {"max_new_tokens": 2 + 5 * runtime.rank, "do_sample": False}
    assert torch.equal(model.generate(text, **options), reference.generate(text, **options))


def test_auxiliary_loss_and_sequences_that_end_at_different_times(pools):
    pools(2, "cpu").run(auxiliary_loss_and_generate)


def load_and_save(ep_size, wrapper, source, target):
    runtime = shared_runtime(device="cpu", ep_size=ep_size)
    model = overlap.from_pretrained(source, runtime)
    assert type(model) is getattr(transformers, type(model).__name__)
    for module in expert_modules(model):
        part = local(module.down_proj)
        assert len(part) == 8 // ep_size
    logits = model(mine(TEXT, runtime)).logits.detach()
    overlap.save_pretrained(WRAPPERS[wrapper](model, runtime), target)
    return logits


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("size", "wrapper"),
    [(2, "ddp"), pytest.param(4, "fsdp", marks=pytest.mark.quick(family="gpt_oss"))],
)
def test_loading_and_saving(pools, tmp_path, size, wrapper, family):
    reference = stock(family).eval()
    reference.save_pretrained(tmp_path / "in")
    logits = pools(size, "cpu").run(load_and_save, 2, wrapper, tmp_path / "in", tmp_path / "out")
    assert_close(torch.cat(logits), reference(TEXT).logits)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(reopened).__name__ == reopened.config.architectures[0]
    torch.testing.assert_close(weights(reopened), weights(reference), rtol=0, atol=0)


def test_compiled_blocks_are_saved_under_their_own_names(tmp_path):
    model = overlap.parallelize(stock("olmoe"), shared_runtime(device="cpu"))
    model.model.layers[0] = torch.compile(model.model.layers[0])
    overlap.save_pretrained(model, tmp_path)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(weights(reopened), weights(stock("olmoe")))


def train_with_trainer(folder, convert=True, adapters=False):
    model = stock("mixtral")
    model = overlap.parallelize(model, shared_runtime(device="cpu")) if convert else model
    if adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, use_cpu=True, optim="sgd", learning_rate=0.1, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in TEXT]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return weights(model)


def trainer_is_refused(folder, adapters):
    with pytest.raises(ConfigError, match="Trainer"):
        train_with_trainer(folder, adapters=adapters)


def test_trainer_works_on_one_rank_and_is_refused_on_several(pools, tmp_path):
    assert_close(train_with_trainer(tmp_path), train_with_trainer(tmp_path, convert=False))
    for adapters in (False, True):
        pools(2, "cpu").run(trainer_is_refused, tmp_path, adapters)


def test_what_cannot_be_converted_is_named(tmp_path):
    runtime = shared_runtime(device="cpu")
    with pytest.raises(ConfigError, match="Linear has nothing to convert"):
        overlap.parallelize(torch.nn.Linear(2, 2), runtime)
    with pytest.raises(ConfigError, match="parallelized already"):
        overlap.parallelize(overlap.parallelize(stock("olmoe"), runtime), runtime)
    with pytest.raises(ConfigError, match="device_map"):
        overlap.from_pretrained(tmp_path, runtime, device_map="auto")
    spread, quantised = stock("olmoe"), stock("olmoe")
    spread.hf_device_map = {"model": 0, "lm_head": "cpu"}
    quantised.config.quantization_config = {"quant_method": "fp8"}
    for model, word in ((spread, "device_map"), (quantised, "quantised")):
        with pytest.raises(ConfigError, match=word):
            overlap.parallelize(model, runtime)


GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):"]


def answer(model, prompt):
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        return model(ids).logits, model.generate(ids, max_new_tokens=8, do_sample=False)


def fine_tune_granite(folder):
    runtime = shared_runtime(device="cpu")
    model = overlap.from_pretrained(GRANITE, runtime, dtype=torch.float32)
    before = answer(model, PROMPTS[runtime.rank])
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    text = tokenizer(topics[("while", "for")[runtime.rank]], return_tensors="pt").input_ids[:, :64]
    wrapped = overlap.replicate(model.train(), runtime)
    optimizer, losses = torch.optim.SGD(overlap.param_groups(wrapped), lr=0.02), []
    for _ in range(4):
        loss = wrapped(text, labels=text).loss
        loss.backward()
        overlap.clip_grad_norm_(wrapped.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    overlap.save_pretrained(wrapped, folder)
    return before, losses, answer(model.eval(), PROMPTS[runtime.rank])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_real_model_on_two_ranks(pools, tmp_path):
    results = pools(2, "cpu").run(fine_tune_granite, tmp_path)
    pools(2, "cpu").stop()
    for _, losses, _ in results:
        assert losses[-1] < 0.9 * losses[0]
    for source, when in ((GRANITE, 0), (tmp_path, 2)):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        for prompt, result in zip(PROMPTS, results, strict=True):
            torch.testing.assert_close(result[when], answer(model, prompt), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_fp8_experts_stay_near_stock(family):
    reference, runtime = stock(family), shared_runtime(device="cpu")
    model = overlap.parallelize(copy.deepcopy(reference), runtime, expert_dtype="fp8")
    model.gradient_checkpointing_enable()
    got, want = (m(TEXT, labels=TEXT).loss for m in (model.train(), reference))
    assert 1e-5 < abs(got.item() / want.item() - 1) < 0.03
    (got + want).backward()
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, reference)
    )
    assert torch.cosine_similarity(ours, theirs, 0) > 0.95
