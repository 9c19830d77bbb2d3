"""The scripts in launch/ that users copy, on two ranks."""

import os
import re
import runpy
import shutil
import signal
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import transformers

import overlap
from tests.integrations.families import stock

ROOT = Path(__file__).parents[1]
SMALL = "--hidden=64 --layers=2 --experts=4 --seq-len=16 --batch=2 --microbatches=2 --lr=0.01"


def script(name, *arguments):
    """What it prints."""
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        redirect_stdout(StringIO()) as out,
    ):
        runpy.run_path(str(ROOT / "launch" / name), run_name="__main__")
    return out.getvalue()


def pretrain(folder, stop_after=None, *options):
    steps, clip = iter(range(1, 99)), overlap.clip_grad_norm_

    def clip_and_signal(*arguments):
        if next(steps) == stop_after and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)
        return clip(*arguments)

    # Five sequences are two batches on rank 0, and one on rank 1.
    more = [*SMALL.split(), "--steps=6", "--warm-up=2", "--every=3", "--held-out=5", *options]
    try:
        with mock.patch.object(overlap, "clip_grad_norm_", clip_and_signal):
            return script("pretrain.py", ROOT / "README.md", folder, *more).splitlines()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def test_pretraining_saves_on_sigterm_and_resumes(pools, device, tmp_path):
    ranks = pools(2, device)
    whole = ranks.run(pretrain, tmp_path / "whole")[0]
    first, rest = (ranks.run(pretrain, tmp_path / "cut", stop)[0] for stop in (2, None))
    numbers = [
        [float(n) for n in re.findall(r"[\d.]+", " ".join(run))] for run in (whole, first + rest)
    ]
    assert len(first) == 2 and numbers[1] == pytest.approx(numbers[0], rel=1e-3)
    held_out = [float(line.split()[-1]) for line in whole if "held out" in line]
    assert 0 < held_out[1] < held_out[0] < 5.5


def test_pretraining_goes_on_alike_with_context_parallelism(pools, tmp_path, device):
    pools(2, device).run(pretrain, tmp_path / "plain", 2)
    shutil.copytree(tmp_path / "plain", tmp_path / "split")
    plain = pools(2, device).run(pretrain, tmp_path / "plain")[0]
    split = pools(4, device).run(pretrain, tmp_path / "split", None, "--cp=2")[0]
    want, got = ([float(n) for n in re.findall(r"[\d.]+", " ".join(r))] for r in (plain, split))
    assert len(split) == 4 and got == pytest.approx(want, rel=2e-3)


def test_fine_tuning_saves_what_transformers_opens(pools, device, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 3, "b": 4, "c": 5}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "in")
    stock("olmoe").save_pretrained(tmp_path / "in")
    (tmp_path / "text").write_text("a b c " * 20)
    paths, options = (
        (tmp_path / name for name in ("in", "text", "out")),
        ["--seq-len=12", "--lr=0.02"],
    )
    pools(2, device).run(
        script, "finetune_hf.py", *paths, *options, "--steps=8", "--microbatches=2"
    )

    text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        "a b c " * 4, return_tensors="pt"
    )
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)(
            text.input_ids, labels=text.input_ids
        ).loss
        for name in ("in", "out")
    )
    assert after < before / 2


@pytest.mark.slow
def test_the_checkpoint_benchmark_runs_and_leaves_only_its_results(tmp_path):
    script("bench_checkpoints.py", tmp_path, "--gigabytes=0.1", "--rounds=2")
    assert os.listdir(tmp_path) == ["bench.json"]
    assert (tmp_path / "bench.json").read_text().count("checksums add") == 6


@pytest.mark.slow
def test_the_trainer_benchmark_runs(pools):
    (printed,) = pools(1, "cpu").run(script, "bench_trainer.py", "--small", "--steps=1")
    assert re.search(r"Trainer / loop: \d.*LoRA / full: \d", printed, re.S)
