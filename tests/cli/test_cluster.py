"""Whole jobs under each launcher, and what becomes of them when something breaks."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from torch.distributed.run import parse_args

from overlap.distributed import rendezvous
from overlap.errors import ConfigError
from tests.cli.nodes import ENVIRONMENT, ROOT, Nodes
from tests.cli.test_commands import ARGUMENTS, SHORT, curve, losses

TRAIN = ["train", *ARGUMENTS, "runtime.device=cpu"]
NEEDS_MPI = pytest.mark.skipif(
    not shutil.which("mpiexec", path=ENVIRONMENT["PATH"]), reason="needs mpiexec"
)


def one_node_curve(steps=12):
    return pytest.approx(curve({"device": "cpu"}, {**SHORT, "train.steps": steps})[::2], rel=2e-3)


def steps_done(folder):
    log = folder / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


@pytest.mark.slow
def test_two_nodes_in_their_own_networks_train_like_one(tmp_path):
    with Nodes(tmp_path, apart=True) as nodes:
        nodes.start(*TRAIN, "--out=o")
        assert nodes.wait() == [0, 0], nodes.log()
    assert "two-hop" in nodes.log() and "held the others up" in nodes.log()
    assert losses(tmp_path / "o") == one_node_curve()


def test_two_agents_on_loopback_resume_after_a_rank_is_killed(tmp_path):
    folder = tmp_path / "runs/train-mine"
    with Nodes(tmp_path, apart=False) as nodes:
        settings = ["train.steps=16", "train.save_every=4", "runtime.timeout=20"]
        nodes.start(*TRAIN, *settings, RESTARTS=2, JOB="mine")
        nodes.until(lambda: steps_done(folder) >= 6)
        os.kill(nodes.workers()[3], signal.SIGKILL)
        assert nodes.wait() == [0, 0], nodes.log()
    assert re.search(r"two-hop(.|\n)*Resuming after step (4|8|12)\b", nodes.log())
    assert losses(folder) == one_node_curve(16)


@pytest.mark.slow
def test_a_cut_link_ends_both_nodes_with_the_other_named(tmp_path):
    with Nodes(tmp_path, apart=True) as nodes:
        nodes.start(*TRAIN, "train.steps=9999", "runtime.timeout=5", "--out=o")
        nodes.until(lambda: steps_done(tmp_path / "o") >= 2)
        nodes.cut()
        nodes.until(lambda: not nodes.workers())
    for node, others in ((0, "rank 2 and rank 3"), (1, "rank 0 and rank 1")):
        assert re.search(rf"error: {others} did not come to .* timeout of 5 s", nodes.log(node))


@pytest.mark.parametrize(
    "how",
    [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), signal.SIGSTOP],
    ids=["killed", "frozen"],
)
def test_a_rank_that_is_gone_is_named(tmp_path, how):
    with Nodes(tmp_path, apart=False) as nodes:
        nodes.start(*TRAIN, "train.steps=9999", "runtime.timeout=5", "--out=o", ranks_per_node=1)
        nodes.until(lambda: steps_done(tmp_path / "o") >= 2)
        os.kill(nodes.workers()[1], how)
        nodes.until(lambda: re.search(r"exitcode *: 1 ", nodes.log()))
    message = r"error: rank 1 did not come to .* timeout of 5 s, and does not answer"
    assert re.search(message, nodes.log()), nodes.log()


def run(command, **variables):
    environment = ENVIRONMENT | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


@NEEDS_MPI
def test_mpiexec_trains_like_one_process(tmp_path):
    done = run([ROOT / "launch/mpiexec.sh", *TRAIN, f"--out={tmp_path}"], RANKS="4")
    assert done.returncode == 0, done.stderr
    assert "4 ranks" in done.stdout and losses(tmp_path) == one_node_curve()


STUCK = """
import time, torch, overlap
runtime = overlap.Runtime(device="cpu", timeout=5)
layer = overlap.MoE(8, 8, 4, 2, runtime)
time.sleep(600 * runtime.rank)
layer(torch.ones(1, 8))
"""


@NEEDS_MPI
@pytest.mark.slow
def test_mpiexec_ends_though_a_rank_is_stuck():
    done = run(["mpiexec", "-n", "2", sys.executable, "-c", STUCK])
    assert done.returncode != 0
    assert "rank 1 did not come to the plan of layer 0" in done.stderr


@NEEDS_MPI
def test_different_files_on_the_nodes_are_an_error_at_start_up(tmp_path):
    train = [sys.executable, "-m", "overlap", *TRAIN, f"--out={tmp_path}"]
    done = run(["mpiexec", "-n", "1", *train, ":", "-n", "1", *train, "train.lr=0.1"])
    assert done.returncode != 0
    assert "disagree on train.lr: 0.001 on rank 0, 0.1 on rank 1" in done.stderr


def test_mpi_without_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ConfigError, match=r"4 ranks.*moe-overlap\[mpi\]"):
        rendezvous.meet(1)


def test_the_slurm_script_starts_one_torchrun_on_each_node(tmp_path):
    """Slurm's commands are stand-ins, and torchrun's own parser reads what it is given."""
    scripts = {
        "scontrol": '[ "$*" = "show hostnames n[7-8]" ] && printf "n7\\nn8\\n"',
        "srun": 'while [[ $1 == --* ]]; do echo "$1" >&2; shift; done; exec "$@"',
        "torchrun": 'printf "%s\\n" "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    done = run(
        [ROOT / "launch/slurm.sbatch", "train", "a b.yaml"],
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        SLURM_JOB_NUM_NODES="2",
        SLURM_JOB_NODELIST="n[7-8]",
        SLURM_JOB_ID="41",
        SLURM_SUBMIT_DIR=str(ROOT),
    )
    given = parse_args(done.stdout.splitlines())
    assert (given.nnodes, given.rdzv_endpoint, given.rdzv_id) == ("2", "n7:29400", "41")
    assert [given.training_script, *given.training_script_args] == ["overlap", "train", "a b.yaml"]
    assert {"--ntasks=2", "--ntasks-per-node=1"} <= set(done.stderr.split())
