"""A job of two ranks that saves at every step is killed again and again, and loses nothing."""

import json
import multiprocessing
import os
import random
import resource
import sys
import time
from collections import Counter

import pytest
import torch

from overlap.cli import main
from overlap.config import Config
from overlap.experiments.train import Trainer
from tests.cli.test_commands import losses
from tests.ranks import free_port, shared_runtime

SETTINGS = {
    "model.hidden_size": 32,
    "model.intermediate_size": 16,
    "model.layers": 1,
    "router.bias_step": 0.01,
    "train.seq_len": 16,
    "train.global_batch": 4,
    "train.save_every": 1,
}
#: Each rank's shard is larger, and the log stays smaller.
ROOM = 100_000


def rank_of_job(rank, port, arguments, errors, room):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    if room:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    sys.argv = ["overlap", "train", *arguments]
    with open(os.devnull, "w") as sys.stdout, open(errors, "w", buffering=1) as sys.stderr:
        main()


def start(folder, changes, full=None):
    context = multiprocessing.get_context("forkserver")
    multiprocessing.set_forkserver_preload(["overlap", "peft"])
    arguments = [f"{key}={value}" for key, value in (SETTINGS | changes).items()]
    arguments += ["runtime.device=cpu", "runtime.transport=collective", f"--out={folder}"]
    port, ranks = free_port(), []
    for rank in range(2):
        given = (rank, port, arguments, f"{folder}.errors{rank}", ROOM * (rank == full))
        ranks.append(context.Process(target=rank_of_job, args=given, daemon=True))
        ranks[-1].start()
    return ranks


def statuses(ranks):
    for rank in ranks:
        rank.join(120)
        rank.kill()
    return [rank.exitcode for rank in ranks]


def committed(folder):
    path = folder / "checkpoint/checkpoint.json"
    return json.loads(path.read_text())["extra"]["step"] if path.exists() else 0


def wait_for_a_commit(folder, ranks):
    before, start = committed(folder), time.monotonic()
    while committed(folder) == before:
        assert all(rank.is_alive() for rank in ranks), folder.with_suffix(".errors0").read_text()
        time.sleep(0.002)
    return time.monotonic() - start


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kills", "full_disks"), [(2, 1), pytest.param(50, 6, marks=pytest.mark.slow)]
)
def test_the_resumed_curve_equals_an_unbroken_runs(tmp_path, kills, full_disks):
    chance, folder, seen = random.Random(18), tmp_path / "broken", Counter()
    events = ["kill"] * (kills - 1) + ["full disk"] * full_disks
    for number, event in enumerate(["kill", *chance.sample(events, len(events))]):
        changes = {"train.steps": 10**6, "train.keep": chance.choice([1, 2])}
        changes["train.save_in_background"] = number % 2 == 1
        step = committed(folder)
        if event == "full disk":
            assert statuses(start(folder, changes, full=chance.randrange(2))) == [1, 1]
            (line,) = folder.with_suffix(".errors0").read_text().splitlines()
            assert "File too large" in line and committed(folder) == step
        else:
            ranks = start(folder, changes)
            wait_for_a_commit(folder, ranks)
            time.sleep(chance.uniform(0, 2) * wait_for_a_commit(folder, ranks))
            for rank in chance.sample(ranks, 2):
                step = committed(folder)
                rank.kill()
                time.sleep(chance.choice([0, 0.05]))  # the other rank may see it go
            statuses(ranks)
            seen["in a save"] += (folder / "checkpoint/checkpoint.lock").exists()
        seen[event] += 1

        trainer = Trainer(Config().updated(SETTINGS), shared_runtime(device="cpu"))
        trainer.resume(folder / "checkpoint")
        assert trainer.step == committed(folder) >= step
        assert len({shard.parent for shard in folder.glob("checkpoint/*/*.distcp")}) <= 3

    last = {"train.steps": committed(folder) + 2}
    assert statuses(start(folder, last)) == [0, 0]
    assert statuses(start(tmp_path / "unbroken", last | {"train.save_every": 0})) == [0, 0]
    assert losses(folder) == losses(tmp_path / "unbroken")
    print(dict(seen), last)
