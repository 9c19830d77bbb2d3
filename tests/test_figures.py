"""`launch/figures.py`, on parts that are small enough for a CPU."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import jinja2.meta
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
    return script("figures.py", *options, "--parts", folder / "parts.yaml", "--root", folder)


def finds(name, value, status=0):
    """A part whose command finds this value, and then ends with this status."""
    table = {"name": "", "title": "", "notes": [], "rows": [], "summary": {"value": value}}
    report = json.dumps({"points": [{"sweep": {}, "tables": [table]}]})
    program = (
        "import pathlib, sys; out = pathlib.Path(sys.argv[1]); out.mkdir(); "
        f"(out / 'bench.json').write_text({report!r}); sys.exit({status})"
    )
    text = "It is {{ (NAME | one).value }}.".replace("NAME", name)
    return {"run": [shlex.join(["python", "-c", program, "DIR"])], "text": text, "gpu": False}


def test_it_writes_blocks_from_a_bench_and_a_sweep(tmp_path):
    run = [f"overlap {verb} {TINY} 'sweep.runtime.chunks=[1,2]'" for verb in ("bench", "sweep")]
    texts = {
        "bench": '{{ (bench | one("runtime.chunks", 2)).dispatch | ms }}',
        "sweep": '{% for p in sweep %}{{ p["runtime.chunks"] }}: {{ p.step_ms }};{% endfor %}',
    }
    parts = {
        "bench": {"run": [f"{run[0]} bench.tables=transfers"], "gpu": False},
        "sweep": {"run": run[1:], "gpu": False, "pictures": True},
    }
    figures(tmp_path, {name: part | {"text": texts[name]} for name, part in parts.items()})
    bench, sweep = ((tmp_path / f"{name}.md").read_text() for name in parts)
    (report,) = tmp_path.glob("runs/figures-bench-*/0/bench.json")
    measured = json.loads(report.read_text())["points"][1]["tables"][0]["rows"][0]["ms"]["median"]
    assert float(bench.splitlines()[-3]) == pytest.approx(measured, rel=0.01, abs=0.006)
    assert re.search(r"\n1: [\d.]+;2: [\d.]+;\n<!-- end -->\nafter\n$", sweep)
    assert sweep.startswith("before\n") and "old" not in sweep
    assert run[1] in sweep and "CPU, with torch 2." in sweep
    assert all("<svg" in (tmp_path / f"docs/{n}.svg").read_text() for n in ("sweep", "timeline"))


def test_a_part_that_fails_keeps_its_old_block_and_so_does_one_that_repeats_it(tmp_path):
    both = {"text": "{{ (bad | one).value + (good | one).value }}"}
    with pytest.raises(SystemExit, match=r"keep their old figures: bad$"):
        figures(tmp_path, {"bad": finds("bad", 1, 3), "good": finds("good", 42), "both": both})
    for name in ("bad", "both"):
        assert (tmp_path / f"{name}.md").read_text() == PAGE.format(name)
    assert "It is 42." in (tmp_path / "good.md").read_text()

    figures(tmp_path, {"bad": finds("bad", 7), "good": finds("good", 0), "both": both}, "bad")
    assert (tmp_path / "both.md").read_text() == PAGE.format("both").replace("old", "49")


def test_a_wrong_template_stops_no_other_block(tmp_path):
    wrong = finds("wrong", 1) | {"text": "{{ (wrong | one).misspelt | number }}"}
    with pytest.raises(SystemExit, match=r"old figures: wrong$"):
        figures(tmp_path, {"wrong": wrong, "good": finds("good", 42)})
    assert "It is 42." in (tmp_path / "good.md").read_text()
    figures(tmp_path, {"wrong": finds("wrong", 0)}, "--write")
    assert "It is 1." in (tmp_path / "wrong.md").read_text()


def test_no_figure_of_a_gpu_is_measured_without_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="these failed"):
        figures(tmp_path, {"fast": finds("fast", 1) | {"gpu": True}})
    assert "fast: it needs a GPU" in capsys.readouterr().err
    assert (tmp_path / "fast.md").read_text() == PAGE.format("fast")


def test_each_shipped_part_has_one_block_and_settings_that_load(monkeypatch):
    monkeypatch.chdir(ROOT)
    tool, parts = runpy.run_path("launch/figures.py"), (ROOT / "launch/figures.yaml").read_text()
    parts = {name: tool["Part"](**one) for name, one in yaml.safe_load(parts).items()}
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert sorted(re.findall(r"<!-- figures: (\S+) -->", pages)) == sorted(parts)
    for name, part in parts.items():
        read = jinja2.meta.find_undeclared_variables(tool["TEMPLATES"].parse(part.text))
        assert read & parts.keys() == {name} if part.run else read - parts.keys() <= {"cards"}
    for command in (command for part in parts.values() for command in part.run):
        program, verb, *words = shlex.split(command)
        if program == "overlap":
            assert list(config_file.sweep_points(job.read_config(words, "bench_gpu.yaml")))
        else:
            assert (ROOT / verb).exists()


def test_the_docs_say_what_the_stored_results_say(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    assert list(tmp_path.glob("docs/figures/*.json"))
    assert script("figures.py", "--write", "--root", tmp_path) == ""


def test_the_loads_are_those_in_the_docs():
    stored = json.loads((ROOT / "docs/figures/loads.json").read_text())["entries"]
    means = re.findall(r"mean: (\S+)", script("bench_loads.py"))
    assert list(map(float, means)) == pytest.approx([one["mean"] for one in stored], abs=1e-3)


@pytest.mark.slow
def test_the_cold_start_and_the_loss_are_measured(tmp_path):
    command = [sys.executable, ROOT / "launch/bench_cold_start.py", "--small"]
    assert subprocess.check_output(command, text=True).count(" ran on ") == 2
    printed = script("bench_fp8_loss.py", tmp_path, "--steps=3")
    assert len(re.findall(r"largest gap: \d", printed)) == 3
