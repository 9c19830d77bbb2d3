"""`launch/figures.py`, on parts that are small enough for a CPU."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
import yaml

from overlap import config_file
from overlap.cli import job
from tests.test_scripts import ROOT, script

TINY = "runtime.device=cpu bench.tokens=32 model.hidden_size=16 bench.rounds=1 bench.seconds=0"
PAGE = "before\n<!-- figures: {} -->\nold\n<!-- end -->\nafter\n"


def figures(folder, parts, *options):
    (folder / "parts.yaml").write_text(yaml.safe_dump(parts, sort_keys=False))
    for name in parts:
        if not (page := folder / f"{name}.md").exists():
            page.write_text(PAGE.format(name))
    places = ("--parts", folder / "parts.yaml", "--docs", folder)
    return script("figures.py", folder / "results", *options, *places)


def says(text):
    return {"run": [f"python -c 'import sys; print(sys.argv[1]); {text}' OUT"], "gpu": False}


def test_it_writes_tables_from_a_bench_and_a_sweep(tmp_path):
    run = [f"overlap {verb} {TINY} 'sweep.runtime.chunks=[1,2]'" for verb in ("bench", "sweep")]
    parts = {
        "bench": {"run": [f"{run[0]} bench.tables=transfers"], "show": ["GB/s"], "gpu": False},
        "sweep": {"run": run[1:], "show": ["step_ms", "link_busy"], "gpu": False},
    }
    figures(tmp_path, parts)
    bench, sweep = ((tmp_path / f"{name}.md").read_text() for name in parts)
    assert "| config | table | runtime.chunks | link | dispatch, ms | dispatch: GB/s |" in bench
    rows = r"^\| `default` \| Transfers alone \| (\d) \| host memory \| [\d.]+ \(.* to .*\) \|"
    assert re.findall(rows, bench, re.M) == ["1", "2"]
    assert re.findall(r"^\| (\d) \| [\d.]+ \|  \|$", sweep, re.M) == ["1", "2"]
    assert sweep.startswith("before\n") and sweep.endswith("|\n<!-- end -->\nafter\n")
    assert "old" not in sweep and run[1] in sweep and "CPU, with torch 2." in sweep


def test_a_part_that_fails_keeps_its_old_block_and_is_measured_again_later(tmp_path):
    with pytest.raises(SystemExit, match=r"no results.* for: bad$"):
        figures(tmp_path, {"bad": says("sys.exit(3)"), "good": says("print(42)")})
    assert (tmp_path / "bad.md").read_text() == PAGE.format("bad")
    assert "```\nOUT\n42\n```" in (good := (tmp_path / "good.md").read_text())

    (tmp_path / "good.md").unlink()
    figures(tmp_path, {"bad": says("print(7)"), "good": says("sys.exit(3)")})
    assert "\n7\n" in (tmp_path / "bad.md").read_text()
    assert (tmp_path / "good.md").read_text() == good


def test_no_figure_of_a_gpu_is_measured_without_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="there is no GPU"):
        figures(tmp_path, {"fast": says("print(1)") | {"gpu": True}})
    assert (tmp_path / "fast.md").read_text() == PAGE.format("fast")


def test_each_shipped_part_has_one_block_and_settings_that_load(monkeypatch):
    monkeypatch.chdir(ROOT)
    tool, parts = runpy.run_path("launch/figures.py"), (ROOT / "launch/figures.yaml").read_text()
    parts = {name: tool["Part"](**one) for name, one in yaml.safe_load(parts).items()}
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert sorted(re.findall(r"<!-- figures: (\S+) -->", pages)) == sorted(parts)
    for command in (command for part in parts.values() for command in part.run):
        program, verb, *words = shlex.split(command)
        if program == "overlap":
            assert list(config_file.sweep_points(job.read_config(words, "bench_gpu.yaml")))
        else:
            assert (ROOT / verb).exists()


@pytest.mark.slow
def test_the_cold_start_and_the_loss_are_measured(tmp_path):
    command = [sys.executable, ROOT / "launch/bench_cold_start.py", "--small"]
    assert len(re.findall(r"\d s on \w+", subprocess.check_output(command, text=True))) == 2
    printed = script("bench_fp8_loss.py", tmp_path, "--steps=3")
    assert len(re.findall(r"\d, \d.*; gap [\d.]+%", printed)) == 3
