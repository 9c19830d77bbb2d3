"""`sweep`, `tune` and `--trace`."""

import csv
import json
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import overlap
from overlap import config_file
from overlap.a2a.ops import Reference
from overlap.config import Config
from overlap.experiments import reference
from overlap.experiments.bench import baseline, harness
from overlap.experiments.bench.table import Timing
from overlap.experiments.sweep import runner, tuner
from overlap.experiments.sweep.results import Log
from overlap.experiments.sweep.subjects import open_harness
from tests.cli.nodes import ENVIRONMENT
from tests.ranks import shared_runtime

#: grouped_mm cannot take these sizes, which saves compiling the baseline.
TINY = {"model.hidden_size": 18, "model.intermediate_size": 6, "bench.tokens": 16}
TINY |= {"bench.seconds": 0, "bench.rounds": 2, "runtime.device": "cpu"}
QUICK = [f"{key}={value}" for key, value in TINY.items()]
PLACES = {
    "timing": (harness, "interleave"),
    "reference": (reference, "experts"),
    "baseline": (baseline, "mlp"),
}


def rows(folder="o"):
    with Path(folder, "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_point_that_fails_does_not_lose_the_others(overlap_command, device):
    swept = ["sweep.runtime.chunks=[1, 2, 2]", "sweep.model.num_experts=[6, 8]", "cluster.nodes=2"]
    status, output, _ = overlap_command(
        "sweep", *QUICK, f"runtime.device={device}", *swept, "--out=o"
    )
    assert status == 0 and ("SM budgets have no effect" in output) == (device == "cpu")
    found = [(r["model.num_experts"], r["runtime.chunks"], bool(r["error"])) for r in rows()]
    assert found == [("6", "1", True), ("6", "2", True), ("8", "1", False), ("8", "2", False)]
    last = rows()[-1]
    assert float(last["speed_up"]) == pytest.approx(
        float(last["serial_ms"]) / float(last["step_ms"]), 1e-4
    )
    page = Path("o/report.html").read_text()
    assert page.count("<svg") == 2 and "Prediction, not a measurement" in page
    assert "cannot be divided evenly" in page and "src=" not in page and "<link" not in page


UNEVEN = [
    "bench.routing=granite",
    "bench.routing_layer=11",
    "model.num_experts=32",
    "model.top_k=8",
]
UNEVEN += ["runtime.mirror=8", "runtime.transport=peer", "bench.tokens=512"]


def test_uneven_loads_are_shown_with_what_spare_experts_make_of_them(overlap_command):
    swept = ["sweep.runtime.spare_experts=[0, 4]", "runtime.mirror_rank=busiest"]
    status, output, _ = overlap_command("sweep", *QUICK[:2], *QUICK[3:], *UNEVEN, *swept, "--out=o")
    plain, level = (float(row["imbalance"]) for row in rows())
    assert status == 0 and plain > 1.3 and level < 1.05
    for text in (output, Path("o/report.html").read_text()):
        assert f"would bring the busiest to {level:.2f}" in text
        assert f"against {plain:.2f} without the spare experts" in text
    stored = [point.loads.imbalance for point in Log(Path("o")).ended.values()]
    assert stored == pytest.approx([plain, level], 1e-4)


def test_a_killed_sweep_resumes_with_every_point_once(overlap_command):
    arguments = ["sweep", *QUICK, "sweep.runtime.chunks=[1, 2, 3, 4, 5, 6, 7, 8]", "--out=o"]
    slowly = "import time, overlap.experiments.sweep.session as s; w = s.write_csv; "
    slowly += "from overlap.cli import main; "
    slowly += "s.write_csv = lambda p, r: (w(p, r), time.sleep(600 * (len(r) == 3))); main()"
    process = subprocess.Popen([sys.executable, "-c", slowly, *arguments], env=ENVIRONMENT)
    while process.poll() is None and not (Path("o/results.csv").exists() and len(rows()) == 3):
        time.sleep(0.05)
    process.kill()
    process.wait()
    before = rows()
    with Path("o/points.jsonl").open("a") as log:
        log.write('{"version": 1, "key": "cut sh')

    assert overlap_command(*arguments)[0] == 0
    assert [row["runtime.chunks"] for row in rows()] == list("12345678") and rows()[:3] == before
    assert len(Log(Path("o")).ended) == 8 and not Path("o/results.1.csv").exists()


def failing(error, *chunks):
    measure = runner._Bench.measure

    def instead(self, config, point):
        if config.runtime.chunks in chunks:
            raise error
        return measure(self, config, point)

    return mock.patch.object(runner._Bench, "measure", instead)


def test_points_that_end_the_process_cost_two_runs_each(overlap_command):
    class Killed(BaseException):
        pass

    with failing(Killed, 1, 2):
        for _ in range(4):
            with pytest.raises(Killed):
                overlap_command("sweep", *QUICK, "--out=o")
        assert overlap_command("sweep", *QUICK, "--out=o")[0] == 0
    assert [row["error"] for row in rows()] == ["the process ended here, twice"] * 2 + [""]
    with failing(KeyboardInterrupt, 2):
        assert overlap_command("sweep", *QUICK, "--out=o")[0] != 0
    assert [row["error"] for row in rows()] == ["", "interrupted", ""]


def test_a_single_rank_with_a_key_set_by_hand(overlap_command):
    alone = [*QUICK, "runtime.mirror=null", "runtime.chunks=8", "--out=o"]
    for command in ("tune", "sweep"):
        status, output, _ = overlap_command(command, *alone)
        assert status == 0 and "A single rank sends nothing" in output
    (point,) = Log(Path("o")).ended.values()
    assert point.config["runtime"]["chunks"] == 8


@pytest.mark.parametrize("command", ["sweep", "bench"])
@pytest.mark.parametrize(
    "key", ["cluster.nodes", "tune.seconds", "train.lr", "router.scale", "model.shared_experts"]
)
def test_a_key_that_changes_nothing_is_not_swept(overlap_command, command, key):
    status, _, errors = overlap_command(command, *QUICK, f"sweep.{key}=[1, 2]")
    assert status == 2 and f"sweep.{key}: changes no measurement" in errors


def test_a_baseline_has_the_points_gemm_but_not_its_other_knobs():
    config = Config().updated({"runtime.gemm": "torch", "runtime.gemm_tile": 128})
    serial = harness.Harness.plain_serial(config.runtime)
    assert (serial.gemm, serial.gemm_tile) == ("torch", 256)
    assert runner._subject_of(config) != runner._subject_of(Config())


def test_names_from_a_config_stay_text(overlap_command):
    names = ["=1+1", "<script>alert(1)<", '$x^$ & "y"']
    for name in names[:2]:
        with open(name, "wb") as file:
            np.savez(file, version=1, experts=16, ids=np.arange(16).reshape(1, 4, 4))
    swept = [f"sweep.bench.routing={json.dumps(names)}", "--out=o"]
    assert overlap_command("sweep", *QUICK, *swept)[0] == 0
    assert [row["bench.routing"] for row in rows()] == ["'=1+1", *names[1:]]
    page = Path("o/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)&lt;" in page


def one_rank_runs_out(folder, where):
    sizes = {"model.hidden_size": 16, "model.intermediate_size": 8, "runtime.transport": "peer"}
    config = Config().updated(TINY | sizes | {"runtime.timeout": 60})
    config = config.model_copy(update={"sweep": {"runtime.chunks": [1, 2]}})
    job, (owner, name) = shared_runtime(device="cpu", ep_size=1), PLACES[where]
    real, calls = getattr(owner, name), []

    def tight(*arguments, **options):
        calls.append(1)
        if job.rank == 1 and len(calls) == 1:
            raise torch.OutOfMemoryError("no room")
        return real(*arguments, **options)

    group = job.engine.group
    with mock.patch.object(owner, name, tight):
        running = runner.Job(group, job.device, folder, partial(open_harness, group=group))
        results = list(runner.Sweep(config, running).run())
    return [("no room" in (result.error or ""), bool(result.pytorch_ms)) for result in results]


@pytest.mark.parametrize("where", PLACES)
def test_one_rank_that_runs_out_of_memory_fails_one_point_at_most(pools, tmp_path, where):
    want = [(False, False)] * 2 if where == "baseline" else [(True, False), (False, True)]
    assert pools(2, "cpu").run(one_rank_runs_out, tmp_path, where) == [want] * 2


def test_sweep_and_tune_can_take_whole_blocks(overlap_command):
    blocks = [*QUICK, "bench.tables=blocks", "train.seq_len=8", "train.microbatches=2", "--out=o"]
    assert overlap_command("sweep", *blocks, "sweep.runtime.schedule=[paired, chunked]")[0] == 0
    assert [row["error"] for row in rows()] == ["", ""]
    status, output, _ = overlap_command("tune", *blocks, "tune.seconds=1e-9")
    assert status == 0 and "Stopped after tune.seconds" in output and "schedule=serial: " in output
    schedule = "serial" if ", kept" in output else "paired"
    with overlap.Runtime.from_yaml("o/tuned.yaml") as runtime:
        started = config_file.load("o/config.yaml")
        settled = {"runtime.schedule": schedule, "runtime.comm_sms": 2, "runtime.chunks": 1}
        assert runtime.config == started.updated(settled).runtime


def test_tune_goes_on_when_a_candidate_runs_out_of_memory(overlap_command):
    with mock.patch.object(harness, "interleave", side_effect=torch.OutOfMemoryError("no room")):
        status, output, _ = overlap_command(
            "tune", *QUICK, "runtime.comm_sms=20", "runtime.chunks=4", "--out=o"
        )
    assert status == 0 and output.count("no room") == 5
    assert config_file.load("o/tuned.yaml") == config_file.load("o/config.yaml")


def search(wrong_chunks=None):
    """Against made-up times that are best at two chunks."""
    config = Config().updated(TINY | {"runtime.comm_sms": 20, "runtime.chunks": 4})
    combine, group = Reference.combine, shared_runtime(device="cpu", ep_size=1).engine.group

    def timed(_, variants, rounds):
        cost = {name: abs(settings.chunks - 2) + 1 for name, (settings, _) in variants.items()}
        return {name: Timing.of([ms]) for name, ms in cost.items()}

    def spoil(sums):
        sums.x.add_(9 * (bench.runtime.config.chunks == wrong_chunks))

    def faulty(self, plan, stream, handshake, job, sums, *rest):
        combine(self, plan, stream, handshake, job, sums, *rest)
        plan.call(stream, spoil, sums)

    with (
        open_harness(config, group) as bench,
        mock.patch.object(harness.Harness, "time", timed),
        mock.patch.object(Reference, "combine", faulty),
    ):
        found = tuner.Search(bench, config.runtime, 120)
        trials = [(trial.value, trial.error is None) for trial in found.trials()]
    return trials, found.best.chunks


def test_tune_has_a_fixed_order_and_counts_only_right_results(pools):
    order = [2, 1, 8, 16, "serial"]
    assert pools(2, "cpu").run(search, -1) == [([(value, True) for value in order], 2)] * 2
    assert pools(2, "cpu").run(search, 2) == [([(value, value != 2) for value in order], 1)] * 2


def test_tune_does_not_follow_a_median_that_a_busy_host_has_moved():
    config = Config().updated(TINY | {"runtime.mirror": 2, "runtime.chunks": 2})

    def timed(_, variants, rounds):
        """Every candidate has the lower median, but only one chunk is faster in fast rounds too."""
        settings, usual = variants["new"][0], Timing.of([10, 10, 10, 13, 13, 13, 13])
        fast = 9 if settings.chunks == 1 and settings.schedule != "serial" else 10
        return {"new": Timing.of([fast] * 3 + [12] * 4), "old": usual}

    with (
        open_harness(config, shared_runtime(device="cpu").engine.group) as bench,
        mock.patch.object(harness.Harness, "time", timed),
    ):
        trials = list(tuner.Search(bench, config.runtime, 120).trials())
    assert len(trials) > 2 and [trial.value for trial in trials if trial.kept] == [1, "serial"]


@pytest.mark.parametrize("command", ["train", "bench"])
def test_a_trace_has_every_step_on_its_track(overlap_command, device, command):
    small = [
        *QUICK,
        "bench.tables=step",
        "train.steps=2",
        "train.seq_len=8",
        "train.microbatches=2",
    ]
    small += ["runtime.mirror=2", "runtime.chunks=2", f"runtime.device={device}"]
    assert overlap_command(command, *small, "--trace", "--out=o")[0] == 0
    events = json.loads(Path("o/trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    assert {("comm", "dispatch 0"), ("compute", "backward experts 1")} <= {
        (tracks[span["tid"]], span["name"]) for span in spans
    }
    for track in tracks:
        times = sorted((s["ts"], s["ts"] + s["dur"]) for s in spans if s["tid"] == track)
        assert all(end <= start + 1 for (_, end), (start, _) in pairwise(times))


def test_steps_are_named_for_the_profiler_and_only_for_it():
    layer = overlap.MoE(8, 8, 4, 2, shared_runtime(device="cpu", mirror=2))
    with mock.patch.object(torch.profiler, "record_function", side_effect=AssertionError):
        layer(torch.ones(4, 8)).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.ones(4, 8)).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"overlap: combine 3", "overlap: backward weight gradients"} <= names


def test_deepseeks_set_up_is_swept_on_a_mirror_of_eight_nodes(overlap_command):
    path = Path(overlap.__file__).parents[1] / "configs/sweeps/deepseek_v3.yaml"
    slow = ["runtime.network_gb_s=0.001", "sweep.runtime.comm_sms=[8]", "bench.tokens=64"]
    status, output, _ = overlap_command("sweep", str(path), *QUICK, *slow, "--out=o")
    assert status == 0 and "two hops across 8 nodes" in " ".join(output.split()), output
    assert "mean load" in " ".join(output.split()) and "mirror_rank" not in output
    (row,) = rows()
    assert row["error"] == "" and 0 < float(row["link_busy"]) <= 1
    least = 4 * 3 * 64 * 18 * 4 / 1e3  # four transfers of rows for three other nodes, at 1 MB/s
    assert 0.9 * least < float(row["bound_ms"]) < float(row["step_ms"])
