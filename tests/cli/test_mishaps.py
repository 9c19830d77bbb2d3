"""The commands on a full disk, on damaged or changed files, and in a run that diverges."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import overlap
from overlap.experiments.bench import harness
from overlap.experiments.data import Text
from overlap.experiments.train import Trainer
from tests.cli.nodes import ENVIRONMENT
from tests.cli.test_commands import losses
from tests.cli.test_sweep import QUICK, rows
from tests.disk import contents, room_for

TRAIN = ["train", "--out=o", "runtime.device=cpu", "train.seq_len=16", "train.global_batch=2"]
TRAIN += ["model.hidden_size=32", "model.intermediate_size=16", "model.layers=1"]
OUT, CHECKPOINT = Path("o"), Path("o/checkpoint")


def one_line(outcome, pattern):
    status, _, errors = outcome
    assert status == 1 and re.fullmatch(f"error: .*{pattern}.*\n", errors), errors


def before_step(number, action):
    batch = Text.batch

    def instead(self, step, *arguments):
        if step == number:
            action()
        return batch(self, step, *arguments)

    return mock.patch.object(Text, "batch", instead)


@pytest.mark.parametrize("room", [0, 500, 1300, 10_000])
def test_train_on_a_full_disk_loses_nothing(overlap_command, room):
    """With more room it gets further: the config, the copy of the log, the log, the save."""
    assert overlap_command(*TRAIN, "train.steps=11", "train.save_every=11")[0] == 0
    saved, curve = contents(CHECKPOINT), losses(OUT)
    with room_for(room):
        outcome = overlap_command(*TRAIN, "train.steps=20", "train.save_every=20")
    one_line(outcome, "File too large: '.*o/")
    assert contents(CHECKPOINT) == saved and losses(OUT)[:11] == curve
    assert (OUT / "config.yaml").stat().st_size
    assert overlap_command(*TRAIN, "train.steps=20")[0] == 0
    assert losses(OUT)[:11] == curve and len(losses(OUT)) == 20


@pytest.mark.parametrize(("command", "file"), [("bench", "bench.json"), ("sweep", "points.jsonl")])
def test_an_experiment_on_a_full_disk_keeps_its_points(overlap_command, command, file):
    arguments = [command, *QUICK, "bench.tables=step", "runtime.mirror=null", "--out=o"]
    assert overlap_command(*arguments, "sweep.runtime.chunks=[1]")[0] == 0
    with room_for((OUT / file).stat().st_size + 500):
        one_line(overlap_command(*arguments, "sweep.runtime.chunks=[1, 2]"), "File too large: 'o/")
    if command == "bench":
        assert len(json.loads((OUT / file).read_text())["points"]) == 1
    else:
        assert [bool(json.loads(line)["times"]) for line in (OUT / file).open()] == [False, True]


def test_train_does_not_start_afresh_over_weights(overlap_command):
    assert overlap_command(*TRAIN, "train.steps=2", "train.save_every=2")[0] == 0
    (CHECKPOINT / "checkpoint.json").unlink()
    before = contents(OUT)
    one_line(overlap_command(*TRAIN, "train.steps=2", "train.save_every=2"), "json is missing")
    assert contents(OUT) == before


@pytest.mark.parametrize("name", ["checkpoint.json", "save-1/.metadata"])
def test_train_on_a_damaged_checkpoint(overlap_command, name):
    assert overlap_command(*TRAIN, "train.steps=2", "train.save_every=2")[0] == 0
    (CHECKPOINT / name).write_text('{"version": 1, "data": "save-1"}')
    one_line(overlap_command(*TRAIN), name)


def test_train_on_another_programs_checkpoint(overlap_command):
    def save(trainer, _):
        overlap.save_checkpoint(CHECKPOINT, trainer.model, trainer._optimizer)
        return iter(())

    with mock.patch.object(Trainer, "run", save):
        overlap_command(*TRAIN)
    one_line(overlap_command(*TRAIN), "was not written by overlap train")


def test_a_second_run_in_the_same_folder_is_refused(overlap_command):
    outcomes = []
    with before_step(3, lambda: outcomes.append(overlap_command(*TRAIN, "train.steps=1"))):
        assert overlap_command(*TRAIN, "train.steps=4")[0] == 0
    one_line(outcomes[0], "another job is training in o")
    assert len(losses(OUT)) == 4


@pytest.mark.filterwarnings("ignore:a save is put off", "ignore:step . is skipped")
@pytest.mark.parametrize("settings", [["train.steps=24"], ["train.steps=5"]], ids=["long", "short"])
def test_a_run_that_diverges_keeps_its_checkpoint(overlap_command, settings):
    assert overlap_command(*TRAIN, "train.steps=4", "train.save_every=1")[0] == 0
    good = contents(CHECKPOINT)
    outcome = overlap_command(*TRAIN, *settings, "train.save_every=1", "train.lr=1e6")
    one_line(outcome, "training has diverged")
    assert contents(CHECKPOINT) == good


def overflowing(*calls):
    clip, count = overlap.clip_grad_norm_, iter(range(1, 100))

    def instead(*arguments):
        return torch.tensor(torch.inf) if next(count) in calls else clip(*arguments)

    return mock.patch("overlap.experiments.train.clip_grad_norm_", instead)


def test_only_skipped_steps_in_a_row_end_a_run(overlap_command):
    arguments = [*TRAIN, "train.steps=8", "train.save_every=2"]
    with overflowing(3, 4, 6, 7, 9), pytest.warns(UserWarning, match="is skipped") as warned:
        assert overlap_command(*arguments)[0] == 0
    assert [str(w.message)[:6] for w in warned if "skipped" in str(w.message)] == [
        "step 3",
        "step 6",
    ]
    assert json.loads((CHECKPOINT / "checkpoint.json").read_text())["extra"]["step"] == 8
    with overflowing(2, 3), pytest.warns(UserWarning, match="step 10 is skipped"):
        outcome = overlap_command(*arguments, "train.steps=20", "train.max_skipped=2")
    one_line(outcome, "diverged by step 11: the last 2 steps were skipped")


def test_train_keeps_several_saves_made_in_the_background(overlap_command):
    settings = ["train.save_every=2", "train.keep=2", "train.save_in_background=true"]
    assert overlap_command(*TRAIN, "train.steps=7", *settings)[0] == 0
    copies = sorted(CHECKPOINT.glob("*/manifest.json"))
    assert [json.loads(path.read_text())["extra"]["step"] for path in copies] == [6, 7]
    with room_for(10_000):
        one_line(overlap_command(*TRAIN, "train.steps=8", *settings), "File too large")


def test_a_text_that_is_cut_short_during_the_run(tmp_path):
    """In a process of its own, since a mapped file would end it with SIGBUS."""
    (tmp_path / "t").write_bytes(b"ab" * 10**5)
    code = "import os; from overlap.cli import main; from overlap.experiments.data import Text; "
    code += "b = Text.batch; Text.batch = lambda *a: (os.truncate('t', 9), b(*a))[1]; main()"
    command = [sys.executable, "-c", code, *TRAIN, "train.text=t"]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    one_line((done.returncode, done.stdout, done.stderr), "train.text: t was cut from 200000 to 9")


def test_another_text_of_the_same_size_gets_a_warning(overlap_command):
    arguments = [*TRAIN, "train.text=t", "train.save_every=1"]
    Path("t").write_bytes(b"ab" * 100)
    assert overlap_command(*arguments, "train.steps=1")[0] == 0
    Path("t").write_bytes(b"cd" * 100)
    with pytest.warns(UserWarning, match=r"trained with another train\.text"):
        assert overlap_command(*arguments, "train.steps=2")[0] == 0


@pytest.fixture
def measured(overlap_command, monkeypatch):
    """Runs a sweep of one point, and says how many points that measured."""
    monkeypatch.setattr("overlap.experiments.sweep.plots.budgets", lambda _: "")
    monkeypatch.setattr("overlap.experiments.sweep.plots.lanes", lambda _: "")

    def run(*settings):
        with mock.patch.object(harness, "interleave", wraps=harness.interleave) as timing:
            outcome = overlap_command("sweep", *QUICK, "runtime.chunks=1", "--out=o", *settings)
        assert outcome[0] == 0 and [row["error"] for row in rows()] == [""], outcome
        return timing.call_count

    return run


def test_a_sweep_measures_a_changed_trace_again(measured):
    counts = []
    for shift in (0, 0, 1):
        np.savez("t.npz", version=1, experts=16, ids=np.roll(np.arange(16), shift).reshape(1, 4, 4))
        counts.append(measured("bench.routing=t.npz"))
    assert counts == [1, 0, 1]


@pytest.mark.parametrize(
    "damage", [('"serial":{', '"sirial":{'), ('"compute_sms"', '"c"'), ('"version"', '"v"')]
)
def test_a_damaged_point_is_measured_again(measured, damage):
    measured()
    log = OUT / "points.jsonl"
    log.write_text(log.read_text().replace(*damage))
    with pytest.warns(UserWarning, match=r"points\.jsonl: . line.* damaged"):
        assert measured() == 1


def test_a_sweep_resumes_from_a_config_with_fewer_keys(measured):
    measured()
    config = OUT / "config.yaml"
    config.write_text(config.read_text().replace("  save_every: 0\n", ""))
    assert measured() == 0 and "results.1.csv" not in os.listdir(OUT)
