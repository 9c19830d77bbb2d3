"""The commands, as users run them."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from overlap import config_file
from overlap.config import Config
from overlap.errors import OverlapError
from overlap.experiments import bench
from overlap.experiments.bench.baseline import RowPerPick
from overlap.experiments.bench.careful import RowPerRank
from overlap.experiments.bench.workload import Workload
from overlap.experiments.train import Trainer
from tests.ranks import shared_runtime

ROOT = Path(__file__).parents[2]
SHORT = {"train.steps": 12, "train.seq_len": 32, "train.global_batch": 6, "model.dtype": "fp32"}
ARGUMENTS = [f"{key}={value}" for key, value in SHORT.items()]


def losses(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line["loss"] for line in lines]


def curve(settings, changes=SHORT):
    trainer = Trainer(Config().updated(changes), shared_runtime(**settings))
    return [value for step in trainer.run() for value in (step.loss, step.grad_norm)]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.quick(settings="collective", size=2)
def test_any_number_of_ranks_gives_the_same_curve(on_ranks, device, size):
    """Six sequences do not divide among four ranks. The norms would show a wrong factor."""
    alone = curve({"device": device})
    assert alone[-2] < 0.7 * alone[0]
    assert on_ranks(size, curve) == [pytest.approx(alone, rel=2e-3)] * size


@pytest.mark.parametrize("schedule", ["paired", "chunked", "serial"])
@pytest.mark.quick(schedule="paired")
def test_microbatches_give_the_same_curve(pools, device, schedule):
    """Three sequences in four micro-batches leave one empty."""
    changes = {**SHORT, "train.steps": 3}
    settings = {"device": device, "schedule": schedule}
    cut = pools(2, device).run(curve, settings, changes | {"train.microbatches": 4})
    assert cut == [pytest.approx(curve({"device": device}, changes), rel=2e-3)] * 2


def test_spare_experts_give_the_same_curve(pools):
    changes = {**SHORT, "train.steps": 4}
    results = pools(2, "cpu").run(curve, {"device": "cpu", "spare_experts": 1}, changes)
    assert results == [pytest.approx(curve({"device": "cpu"}, changes), rel=2e-3)] * 2


def test_training_ends_with_the_ranks_loads(overlap_command):
    mirrored = ["runtime.device=cpu", "runtime.mirror=8", "train.steps=2"]
    status, output, _ = overlap_command("train", *mirrored)
    assert status == 0 and " would bring the busiest to 1.0" in output.partition("\nLoad: ")[2]


def test_more_ranks_than_sequences(pools):
    changes = {**SHORT, "train.global_batch": 1, "train.steps": 2}
    results = pools(2, "cpu").run(curve, {"device": "cpu"}, changes)
    assert results == [pytest.approx(curve({"device": "cpu"}, changes), rel=1e-4)] * 2


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_narrow_dtypes_follow_the_fp32_curve(device, dtype):
    short = {**SHORT, "train.steps": 4}
    narrow = curve({"device": device}, {**short, "model.dtype": dtype})
    assert narrow == pytest.approx(curve({"device": device}, short), rel=0.05)


@pytest.mark.parametrize(
    "launcher",
    [
        ["-m", "overlap", "train", "--nproc", "2"],
        pytest.param(
            [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--nproc-per-node=2",
                "-m",
                "overlap",
                "train",
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["nproc", "torchrun"],
)
def test_launchers(tmp_path, launcher):
    command = [sys.executable, *launcher, *ARGUMENTS, "runtime.device=cpu", "--out", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "2 ranks" in done.stdout and "tokens/s" in done.stdout
    assert losses(tmp_path) == pytest.approx(curve({"device": "cpu"})[::2], rel=1e-3)


def interrupt(process):
    process.send_signal(signal.SIGINT)


def kill_a_rank(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(children[-1]), signal.SIGKILL)


@pytest.mark.parametrize(
    ("setting", "event", "status", "message"),
    [
        ("train.steps=100000", interrupt, 130, ""),
        pytest.param("train.steps=100000", kill_a_rank, 1, "by SIGKILL", marks=pytest.mark.slow),
        pytest.param("runtime.ranks_per_node=3", None, 2, "ranks_per_node", marks=pytest.mark.slow),
    ],
    ids=["interrupted", "killed", "refused"],
)
def test_own_ranks_end_without_a_traceback(tmp_path, setting, event, status, message):
    command = [sys.executable, "-m", "overlap", "train", "--nproc=2", f"--out={tmp_path}"]
    command += [*ARGUMENTS, "runtime.device=cpu", setting]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        if event:
            next(line for line in process.stdout if line.startswith("step 1/"))
            event(process)
        errors = process.communicate()[1]
    assert process.returncode == status, errors
    assert message in errors and "Traceback" not in errors


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host", "collective"])
@pytest.mark.parametrize("size", [2, 4])
def test_torchrun_on_gpus(tmp_path, size, transport):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={size}"]
    train = ["-m", "overlap", "train", *ARGUMENTS, f"runtime.transport={transport}"]
    command = [sys.executable, *torchrun, *train, "--out", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert f"{size} ranks on cuda" in done.stdout and f"{transport} transport" in done.stdout
    assert losses(tmp_path) == pytest.approx(curve({"device": "cuda"})[::2], rel=2e-3)


def test_train_on_a_file_and_keep_earlier_results(overlap_command):
    Path("mine.txt").write_bytes(b"ab\xff" * 40)
    for steps in (12, 2):
        arguments = [*ARGUMENTS, "train.text=mine.txt", f"train.steps={steps}", "--out", "o"]
        assert overlap_command("train", *arguments)[0] == 0
    assert len(losses(Path("o"))) == config_file.load("o/config.yaml").train.steps == 2
    earlier = Path("o/metrics.1.jsonl").read_text().splitlines()
    assert json.loads(earlier[11])["loss"] < 0.5


DEEPSEEK = {
    **SHORT,
    "train.steps": 6,
    "train.save_every": 2,
    "model.shared_experts": 1,
    "router.scores": "sigmoid",
    "router.bias_step": 0.01,
}


def three_steps(folder):
    changes = {**DEEPSEEK, "train.wrapper": "fsdp"}
    trainer = Trainer(Config().updated(changes), shared_runtime(device="cpu", ep_size=2))
    return [metrics.loss for metrics in itertools.islice(trainer.run(folder / "checkpoint"), 3)]


def test_train_resumes_on_another_number_of_ranks(overlap_command, pools, tmp_path):
    first = pools(4, "cpu").run(three_steps, tmp_path)[0]
    lines = [json.dumps({"step": n + 1, "loss": loss}) + "\n" for n, loss in enumerate(first)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    arguments = [*(f"{k}={v}" for k, v in DEEPSEEK.items()), "runtime.device=cpu", "--out=."]
    assert "Resuming after step 2" in overlap_command("train", *arguments)[1]
    assert losses(tmp_path) == pytest.approx(curve({"device": "cpu"}, DEEPSEEK)[::2], rel=1e-4)
    with pytest.warns(UserWarning, match=r"trained with another train\.seed$"):
        assert "is at step 6" in overlap_command("train", *arguments, "train.seed=9")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bad.yaml"], "bad.yaml:2: runtime.chunk: unknown key; did you mean chunks?"),
        (["absent.yaml"], "absent.yaml: No such file"),
        (["train.text=absent"], "train.text: cannot read absent"),
        (["train.text=bad.yaml"], "has 19 bytes, but train.seq_len 128 needs at least 129"),
        (["--nproc", "3"], "8 experts cannot be divided evenly among 3 ranks"),
        (
            ["--nproc=4", "runtime.pp_size=2"],
            "model.layers: a pipeline of 2 ranks needs at least 4",
        ),
        (["--nproc", "0"], "must be auto or at least 1"),
        (["--out", "bad.yaml"], "cannot write to bad.yaml"),
    ],
)
def test_wrong_settings_get_one_line_and_status_2(overlap_command, arguments, message):
    Path("bad.yaml").write_text("runtime:\n  chunk: 4")
    status, _, errors = overlap_command("train", *arguments)
    assert status == 2
    assert message in errors and errors.count("\n") == 1


def test_bench_reports_every_variant_for_every_point(overlap_command):
    status, output, _ = overlap_command(
        "bench",
        "runtime.device=cpu",
        "bench.tokens=64",
        "bench.seconds=0",
        "bench.tables=[step, transfers, experts]",
        "sweep.runtime.chunks=[1, 2]",
        "--out=o",
    )
    assert status == 0 and "speed-up over serial" in output
    points = json.loads(Path("o/bench.json").read_text())["points"]
    assert [point["sweep"] for point in points] == [{"runtime.chunks": 1}, {"runtime.chunks": 2}]
    step, transfers, experts = (
        {row["name"]: row["ms"]["median"] for row in table["rows"]} for table in points[0]["tables"]
    )
    assert list(step) == ["compute", "serial", "overlapped", "pytorch", "a row for each pick"]
    assert list(transfers) == ["dispatch", "combine"]
    assert list(experts) == ["ours", "grouped_mm", "ceiling"]
    speed_up = points[0]["tables"][0]["summary"]["speed-up over serial"]
    assert speed_up == step["serial"] / step["overlapped"]


def test_bench_refuses_a_table_before_it_times_another(overlap_command):
    status, output, errors = overlap_command(
        "bench", "runtime.device=cpu", "bench.tables=[step, local]"
    )
    assert status == 2 and "local cannot be timed without a GPU" in errors
    assert "speed-up" not in output


def test_bench_plays_the_busiest_rank_with_the_default_tables_that_can(overlap_command):
    brief = ("runtime.device=cpu", "bench.tokens=16", "bench.rounds=1", "bench.seconds=0")
    status, output, _ = overlap_command("bench", *brief, "runtime.mirror_rank=busiest")
    assert status == 0 and "speed-up over serial" in output and "Transfers" not in output
    status, _, errors = overlap_command(
        "bench", *brief, "runtime.mirror_rank=busiest", "bench.tables=transfers"
    )
    assert status == 2 and "transfers cannot be timed with runtime.mirror_rank" in errors


def test_bench_reports_the_budget_that_the_first_call_settled(overlap_command, monkeypatch):
    def settles(config, runtime):
        monkeypatch.setattr(type(runtime.partition), "comm_sms", 6)
        yield bench.Table("step", "A step", [])

    monkeypatch.setattr(bench, "run", settles)
    status, output, _ = overlap_command("bench", "runtime.device=cpu", "--out=o")
    assert status == 0 and "This ran on 4 mirrored ranks" in output
    assert json.loads(Path("o/bench.json").read_text())["points"][0]["comm_sms"] == 6


@pytest.mark.parametrize("setting", ["model.expert_dtype=fp8", "runtime.dispatch_dtype=fp8"])
def test_bench_checks_and_times_fp8_on_a_slowed_link(overlap_command, setting):
    small = ["runtime.device=cpu", "bench.tokens=64", "bench.seconds=0", "bench.rounds=1"]
    status, output, errors = overlap_command(
        "bench", setting, *small, "bench.tables=[step, transfers]", "runtime.link_gb_s=2", "--out=o"
    )
    assert status == 0 and "slowed to 2 GB/s" in output, errors
    rows = json.loads(Path("o/bench.json").read_text())["points"][0]["tables"][1]["rows"]
    there, back = (row["figures"]["GB/s"] * row["ms"]["median"] for row in rows)
    assert there / back == pytest.approx(288 / 1024)


def test_bench_times_whole_blocks_under_each_schedule(overlap_command):
    small = ["model.hidden_size=64", "model.intermediate_size=32", "model.heads=2"]
    small += ["train.seq_len=16", "train.microbatches=3", "bench.tokens=32", "bench.seconds=0"]
    small += ["bench.rounds=1", "runtime.transport=host", "bench.skew=4", "--out=o"]
    status, output, errors = overlap_command("bench", str(ROOT / "configs/blocks.yaml"), *small)
    assert status == 0 and "speed-up over chunked" in output, errors
    (table,) = json.loads(Path("o/bench.json").read_text())["points"][0]["tables"]
    assert [row["name"] for row in table["rows"]][:4] == ["compute", "serial", "chunked", "paired"]


def test_bench_compares_a_transformers_model(overlap_command):
    Path("c.yaml").write_text("bench: {tables: transformers, rounds: 1, seconds: 0}")
    status, output, errors = overlap_command("bench", "c.yaml", *ARGUMENTS)
    assert status == 0, errors
    assert "speed-up" in output and "Stock experts: grouped_mm" in output


def bench_check():
    runtime = shared_runtime(device="cpu", expert_grads="sum")
    workload = Workload(Config().updated({"bench.tokens": 200}), runtime)
    ours = workload.ours(runtime)

    def one_token_misrouted(x, ids, weights, experts):
        ids = ids.clone()
        ids[7, 0] = (ids[7, 0] + (runtime.rank == 1)) % 8
        return ours(x, ids, weights, experts)

    workload.check({"ours": ours, "usual": RowPerPick(runtime)})
    workload.check({f"{chunks} chunks": RowPerRank(runtime, chunks) for chunks in (1, 3)})
    with pytest.raises(OverlapError, match="faulty is wrong: a row of its output"):
        workload.check({"faulty": one_token_misrouted})


def test_bench_refuses_to_time_a_wrong_result(pools):
    pools(2, "cpu").run(bench_check)


def test_skewed_loads_are_as_skewed_as_asked():
    changes = {"bench.skew": 4, "model.num_experts": 8, "model.hidden_size": 8}
    workload = Workload(Config().updated(changes), shared_runtime(device="cpu"))
    loads = torch.bincount(workload.ids.flatten())
    assert loads.max() / loads.min() == pytest.approx(4, rel=0.03)
