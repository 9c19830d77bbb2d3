"""launch/sft.py, with LoRA on the experts, on two ranks."""

import json
import os
from contextlib import suppress
from pydoc_data.topics import topics
from unittest import mock

import peft
import pytest
import torch
import transformers

from tests.integrations.test_transformers import GRANITE
from tests.integrations.trainers import save_model
from tests.test_scripts import script


def fine_tune(model, folder, probe, *options):
    """The logged losses, and the logits that the trained model gives on the ranks."""
    trainers, train = [], transformers.Trainer.train

    def spy(trainer, *args, **kwargs):
        trainers.append(trainer)
        return train(trainer, *args, **kwargs)

    # accelerate takes the local rank for the GPU, which ranks may share.
    gpu = {"LOCAL_RANK": str(torch.cuda.current_device())} if torch.cuda.is_initialized() else {}
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1", **gpu),
        mock.patch("datasets.config.HF_DATASETS_CACHE", folder / "cache"),
        mock.patch.object(transformers.Trainer, "train", spy),
    ):
        script(
            "sft.py",
            *("--model_name_or_path", model, "--dataset_name", folder / "data"),
            *("--output_dir", folder / "out", "--bf16", "false", "--logging_steps", 1),
            *("--use_peft", "--lora_target_modules", "all-linear"),
            *("--lora_target_parameters", "gate_up_proj", "down_proj"),
            *("--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2, *options),
        )
    (trainer,) = trainers
    with torch.no_grad():
        logits = trainer.model.eval()(probe.to(trainer.args.device)).logits.cpu()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], logits


def check(pools, device, model, folder, texts, *options):
    (folder / "data").mkdir()
    lines = (json.dumps({"text": text}) for text in texts)
    (folder / "data" / "train.jsonl").write_text("\n".join(lines))
    probe = transformers.AutoTokenizer.from_pretrained(model)(texts[0], return_tensors="pt")
    probe, where = probe.input_ids[:, :32], ("--use_cpu", device == "cpu")
    losses, logits = pools(2, device).run(fine_tune, model, folder, probe, *where, *options)[0]
    print("losses", losses)
    assert losses[-1] < 0.8 * losses[0]

    adapters = peft.load_peft_weights(str(folder / "out"), device="cpu")
    on_experts = [v for name, v in adapters.items() if "experts" in name and "lora_B" in name]
    assert on_experts and all(value.any() for value in on_experts)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        before = base(probe).logits
        after = peft.PeftModel.from_pretrained(base, folder / "out")(probe).logits
    print("largest difference", (after - logits).abs().max(), "moved", (after - before).abs().max())
    torch.testing.assert_close(after, logits, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(before, logits, atol=0.1)


def test_a_small_model(pools, device, tmp_path):
    model, texts = save_model(tmp_path / "in", "granitemoe"), ["w3 w4 w5 w6 w7 "] * 4
    check(pools, device, model, tmp_path, texts, "--max_steps", 4, "--learning_rate", 0.02)


def test_model_init_kwargs_reach_the_model(tmp_path):
    options = ("--output_dir", tmp_path, "--use_cpu", "--dtype", "bfloat16")
    with mock.patch("overlap.from_pretrained", side_effect=EOFError) as load, suppress(EOFError):
        script("sft.py", *options, "--model_init_kwargs", '{"expert_dtype": "fp8"}')
    assert load.call_args.kwargs.items() >= {"expert_dtype": "fp8", "dtype": "bfloat16"}.items()


def test_the_tokenizer_has_the_models_revision(tmp_path):
    with (
        mock.patch("overlap.from_pretrained"),
        mock.patch("transformers.AutoProcessor.from_pretrained", side_effect=EOFError) as load,
        suppress(EOFError),
    ):
        script("sft.py", "--output_dir", tmp_path, "--use_cpu", "--model_revision", "v2")
    assert load.call_args.kwargs == {"revision": "v2"}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_real_model(pools, device, tmp_path):
    texts = [topics[name] for name in ("while", "for", "if", "assert")]
    options = ("--max_steps", 6, "--learning_rate", 5e-4, "--max_length", 64)
    check(pools, device, GRANITE, tmp_path, texts, *options)
    pools(2, device).stop()
