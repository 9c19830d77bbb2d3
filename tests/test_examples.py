"""The docs' Python runs as it is written. What a fragment leaves to its reader is supplied here."""

import re
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import overlap
from tests.integrations import test_dualpipe
from tests.integrations.families import TEXT, assert_close, mine, stock
from tests.integrations.models import gradients
from tests.integrations.test_transformers import GRANITE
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


@pytest.mark.parametrize("page", ["README.md", "docs/models.md"])
def test_three_lines_then_pairs_then_a_checkpoint(pools, tmp_path, page):
    code = examples(page)[0]
    if page == "README.md":
        code = "\n".join(re.findall(r"^\+(.*)", examples(page, "diff")[0], re.M))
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
