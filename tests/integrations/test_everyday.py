"""What people do to a converted model and its files, beside the documented calls."""

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import overlap
from overlap.errors import CheckpointError, ConfigError, InputError
from overlap.integrations.hf.reloading import reload
from overlap.integrations.whole_state import on_rank_zero
from overlap.runtime.sharding import local
from tests.integrations.families import TEXT, assert_close, stock
from tests.integrations.models import weights
from tests.integrations.test_lora import adapted, config
from tests.ranks import new_runtime, shared_runtime


def converted(family="qwen3_moe", **settings):
    return overlap.parallelize(stock(family), shared_runtime(device="cpu", **settings))


def casts_by_data(out):
    model = converted().bfloat16()
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    for call in (overlap.save_pretrained, lambda *_: model(TEXT), lambda *_: model.state_dict()):
        with pytest.raises(InputError, match=r"says torch\.float32, but holds torch\.bfloat16"):
            call(model, out)


def test_a_cast_that_missed_the_experts_is_refused_and_not_saved(pools, tmp_path):
    pools(2, "cpu").run(casts_by_data, tmp_path)
    assert not list(tmp_path.iterdir())


def saves_by_methods(out):
    model = converted()
    model.model.save_pretrained(out / "inner")
    model.save_pretrained(out / "positional", dist.get_rank() == 0)


def test_the_inner_model_and_positional_arguments(pools, tmp_path):
    pools(2, "cpu").run(saves_by_methods, tmp_path)
    want = stock("qwen3_moe")
    inner = transformers.AutoModel.from_pretrained(tmp_path / "inner")
    assert_close(inner.state_dict(), want.model.state_dict())
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "positional")
    assert_close(whole.state_dict(), want.state_dict())


def saves_gathered_adapters(out):
    model = converted()
    model.add_adapter(config("both"))
    logits = model(TEXT).logits.detach()
    if state := on_rank_zero(model.state_dict(), model):
        model.save_pretrained(out, state_dict=state)
    return logits


def test_transformers_own_adapters_from_a_gathered_state(pools, tmp_path):
    want, _ = pools(2, "cpu").run(saves_gathered_adapters, tmp_path)
    assert_close(peft.PeftModel.from_pretrained(stock("qwen3_moe"), tmp_path)(TEXT).logits, want)


def saves_alone(out):
    with new_runtime(device="cpu", timeout=60) as runtime:
        model = overlap.fully_shard(adapted("qwen3_moe", "dense", runtime), runtime)
        model.save_pretrained(out)
        if runtime.rank == 0:
            runtime.engine.config = runtime.config.model_copy(update={"timeout": 0.5})
            with pytest.raises(CheckpointError, match="rank 1 did not call save_pretrained"):
                model.save_pretrained(out)
        dist.barrier()


def test_sharded_dense_adapters_need_every_rank(pools, tmp_path):
    pools(2, "cpu").run(saves_alone, tmp_path)
    got = peft.PeftModel.from_pretrained(stock("qwen3_moe"), tmp_path)
    assert_close(got(TEXT).logits, adapted("qwen3_moe", "dense")(TEXT).logits)


def loads_whole_weights():
    model, other = converted(), stock("qwen3_moe")
    for parameter in other.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    model.load_state_dict(other.state_dict())
    assert_close(model(TEXT).logits, other(TEXT).logits)


def test_a_stock_models_state_dict_loads(pools):
    pools(2, "cpu").run(loads_whole_weights)


def smooths_labels(out):
    args = transformers.TrainingArguments(
        str(out), use_cpu=True, fsdp=True, label_smoothing_factor=0.1
    )
    trainer = overlap.adapt_trainer(transformers.Trainer)(converted(), args)
    rows = [{"input_ids": row, "labels": row} for row in TEXT]
    want = trainer.label_smoother(stock("qwen3_moe")(TEXT), TEXT, shift_labels=True)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(want.item(), rel=1e-4)


def test_a_sharded_trainer_shifts_the_labels_that_it_smooths(pools, tmp_path):
    pools(2, "cpu").run(smooths_labels, tmp_path)


def mirror_saves(out):
    model, kept = converted(mirror=2), config("dense", modules_to_save=["experts"])
    args = transformers.TrainingArguments(str(out), use_cpu=True)
    rows = [{"input_ids": row} for row in TEXT]  # with no labels, a step would fail
    for save in (
        lambda: overlap.save_pretrained(model, out),
        lambda: model.save_pretrained(out),
        lambda: model.save_pretrained(out, state_dict=model.state_dict()),
        lambda: model.model.save_pretrained(out),
        lambda: peft.get_peft_model(converted(mirror=2), config("second")).save_pretrained(out),
        lambda: peft.get_peft_model(converted(mirror=2), kept).save_pretrained(out),
        lambda: overlap.adapt_trainer(transformers.Trainer)(model, args, None, rows).train(),
        lambda: accelerate.Accelerator(cpu=True).save_model(model, out),
    ):
        with pytest.raises(ConfigError, match="only one rank's experts"):
            save()


def test_a_mirror_writes_no_file_of_a_whole_model(pools, tmp_path):
    pools(1, "cpu").run(mirror_saves, tmp_path)
    assert not list(tmp_path.iterdir())


def adds_parameters_late():
    runtime = shared_runtime(device="cpu")
    model = overlap.fully_shard(converted(), runtime)
    model(TEXT, labels=TEXT).loss.backward()
    model.lm_head = torch.nn.Linear(model.config.hidden_size, 64)
    with torch.no_grad():
        model(TEXT)
    with pytest.raises(ConfigError, match=r"lm_head\.weight came after fully_shard"):
        model(TEXT)
    torch.distributed.fsdp.fully_shard(model.lm_head)
    model(TEXT)

    model = overlap.fully_shard(adapted("qwen3_moe", "dense", runtime), runtime)
    for second in (config("second"), config("second", inference_mode=True)):
        with pytest.raises(ConfigError, match="adapter b came after fully_shard"):
            model.add_adapter("b", second)
    for name, frozen in (("b", True), ("c", False)):
        model.set_adapter("default")
        model.add_adapter(name, config("dense", inference_mode=frozen))
        model(TEXT, labels=TEXT).loss.backward()
        model.set_adapter(name)
        with torch.no_grad():
            model(TEXT)
        with pytest.raises(ConfigError, match=rf"lora_A\.{name}\.weight came after fully_shard"):
            model(TEXT)


def test_what_fsdp_would_not_average_is_not_trained(pools):
    pools(2, "cpu").run(adds_parameters_late)


def saves_prompts(out):
    runtime, models = shared_runtime(device="cpu"), []
    for base in (stock("qwen3_moe"), converted()):
        torch.manual_seed(0)
        prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        models.append(peft.get_peft_model(base, prompts))
    want, model = weights(models[0].prompt_encoder), overlap.fully_shard(models[1], runtime)
    overlap.save_pretrained(model, out)
    opened = peft.PeftModel.from_pretrained(stock("qwen3_moe"), out)
    assert_close(weights(opened.prompt_encoder), want)
    local(model.prompt_encoder["default"].embedding.weight.data).zero_()
    reload(model, out)
    assert_close(weights(model.prompt_encoder), want)


def test_sharded_prompts_are_saved_and_read_and_the_model_card_stays(pools, tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n# My notes\n")
    pools(2, "cpu").run(saves_prompts, tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "My notes" in card and "license: mit" in card and "PEFT" in card
