"""The docs' Python runs as it is written. What a fragment leaves to its reader is supplied here."""

import os
import re
from contextlib import chdir
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import overlap
from tests.integrations import test_dualpipe
from tests.integrations.families import TEXT, assert_close, mine, stock
from tests.integrations.models import gradients, weights
from tests.integrations.test_frameworks import new_accelerator
from tests.integrations.test_transformers import GRANITE
from tests.integrations.trainers import rows, save_model
from tests.ranks import shared_runtime

ROOT = Path(__file__).parents[1]
#: The examples name no device.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def run(code, **names):
    names |= {"torch": torch, "overlap": overlap}
    exec(code, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_a_whole_page(page):
    assert run("\n".join(examples(page)))["y"].isfinite().all()


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_graph():
    (code,) = examples("docs/graphs.md")
    assert run(code)["moe"].experts.down_proj.grad.abs().sum() > 0


def convert_and_pair(folder, code):
    """In `folder`, the real model's name is the path of a small one."""
    with chdir(folder):
        names = run(code, name=GRANITE)
    with names["runtime"] as runtime:
        model, text = names["model"], mine(TEXT, runtime)
        batches = [{"input_ids": text, "labels": text}] * 8
        run(examples("docs/schedules.md")[0], model=model, microbatches=batches)
        grads = gradients(model)
        optimizer = torch.optim.SGD(overlap.param_groups(model))
        saving = examples("docs/checkpoints.md")[0]
        names = run(saving, directory=folder / "saved", model=model, optimizer=optimizer, step=3)
    return grads, names["step"]


def diff(number, side):
    """One of the README's, as it is after the change ("+") or before it ("-")."""
    return "\n".join(re.findall(rf"^[ {side}](.*)", examples("README.md", "diff")[number], re.M))


def own_loop(folder):
    # On a GPU these are the defaults, and a mix of tensors and DTensors is hardest on them.
    with mock.patch("torch.optim.adam._default_to_fused_or_foreach", return_value=(False, True)):
        text = mine(TEXT, shared_runtime(device=DEVICE))
        names = run(diff(1, "+"), name=folder, batch={"input_ids": text, "labels": text})
    with names["runtime"]:
        return weights(names["model"])


def test_the_readmes_own_loop(pools, tmp_path):
    stock("qwen3_moe").save_pretrained(tmp_path)
    stock_names = {
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "DistributedDataParallel": lambda model: model,
    }
    batch = {"input_ids": TEXT, "labels": TEXT}
    want = weights(run(diff(1, "-"), name=tmp_path, batch=batch, **stock_names)["model"])
    for got in pools(2, DEVICE).run(own_loop, tmp_path):
        torch.testing.assert_close(got, want, rtol=0, atol=2e-4)  # a fifth of the step


def with_trainers(folder):
    import trl

    os.environ["OMP_NUM_THREADS"] = "1"
    options = {"use_cpu": DEVICE == "cpu", "bf16": False, "max_steps": 2, "disable_tqdm": True}
    options |= {"learning_rate": 0.01, "adam_epsilon": 1e-3}
    names = {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "name": folder}
    names |= {"SFTTrainer": trl.SFTTrainer, "Trainer": transformers.Trainer}
    names |= {"LoraConfig": peft.LoraConfig, "get_peft_model": peft.get_peft_model}
    names |= {"dataset": rows("plain"), "args": trl.SFTConfig(folder / "out", **options)}
    before, after = (weights(run(diff(0, side), **names)["model"]) for side in "-+")
    assert_close(after, before)

    names |= {"runtime": shared_runtime(device=DEVICE), "accelerator": new_accelerator(DEVICE)}
    trainer, lora, accelerated, joined = examples("docs/finetuning.md")
    rank, device = names["runtime"].rank, names["runtime"].device
    names = run(
        "\n".join([lora, joined, accelerated]), prompts=TEXT[:rank, None].to(device), **names
    )
    assert len(names["answers"]) == rank
    run(trainer, **names | {"args": transformers.TrainingArguments(folder / "out", **options)})
    assert (folder / "out" / "config.json").is_file()


def test_the_readmes_trainer_and_the_fine_tuning_page(pools, tmp_path):
    pools(2, DEVICE).run(with_trainers, save_model(tmp_path))


def test_three_lines_then_pairs_then_a_checkpoint(pools, tmp_path):
    code = examples("docs/models.md")[0]
    reference = stock("granitemoe")
    reference.save_pretrained(tmp_path / GRANITE)
    reference(TEXT, labels=TEXT).loss.backward()
    for grads, step in pools(2, DEVICE).run(convert_and_pair, tmp_path, code):
        assert_close(grads, gradients(reference))
        assert step == 3


def test_a_background_save(tmp_path):
    model = torch.nn.Linear(2, 2)
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "step": 3}
    run(examples("docs/checkpoints.md")[1], directory=tmp_path, **names)
    assert overlap.load_checkpoint(tmp_path, model) == {"step": 3}


@pytest.mark.parametrize(
    "whole",
    [False, pytest.param(True, marks=[pytest.mark.gpu, pytest.mark.hopper, pytest.mark.slow])],
)
def test_deepseeks_block(whole):
    """Its weights are 45 GB, so only a GPU gets its real widths."""
    code = examples("docs/models.md")[1]
    runtime = shared_runtime(device="cuda" if whole else "cpu")
    x = torch.randn(2, 4, 7168 if whole else 16, device=runtime.device)
    mask = torch.arange(8, device=runtime.device).view(2, 4) < 6
    code = code if whole else code.replace("7168, 2048", "16, 8")
    with torch.no_grad():
        names = run(code, runtime=runtime, x=x, mask=mask, task_loss=torch.sum)
    assert names["loss"].isfinite()
    assert torch.equal(names["y"].any(-1), mask)


def pipeline():
    def build_stages(runtime):
        stages = test_dualpipe.four_stages(runtime)
        return [stages[runtime.pp_rank], stages[3 - runtime.pp_rank]]

    x, losses = torch.linspace(-1, 1, 16 * 16, device=DEVICE).view(16, 16), []
    names = {"inputs": x, "targets": -x, "losses": losses, "loss_fn": torch.nn.functional.mse_loss}
    run(examples("docs/schedules.md")[1], build_stages=build_stages, **names)["runtime"].close()
    return x, [loss.item() for loss in losses]


def test_dualpipev(pools):
    x, losses = pools(4, DEVICE).run(pipeline)[0]
    model = torch.nn.Sequential(*test_dualpipe.four_stages(shared_runtime(device=DEVICE)))
    expected = [torch.nn.functional.mse_loss(model(part), -part).item() for part in x.chunk(8)]
    assert losses == pytest.approx(expected, rel=1e-4)
