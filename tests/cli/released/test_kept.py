"""Programs and files of release 0.1.0 keep working. That release wrote all of `stored/`.

Its checkpoint is in `tests/integrations/checkpoint`.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml

from overlap import config_file
from overlap.config import Config
from overlap.experiments import routing
from overlap.experiments.sweep import runner
from tests.cli.released import surface

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "surface.json").read_text())


def breaks(old, new):
    """The parameters for which a call of `old` might not work on `new`."""
    old = [one for one in old if not one[0].startswith("_")]
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    broken = []
    for place, (name, kind, default) in enumerate(old):
        at, now, value = places.pop(name, (None, None, None))
        moved = kind == "POSITIONAL_OR_KEYWORD" and (at, now) != (place, kind)
        if now is None or moved or default not in (None, value):
            broken.append(name)
    needed = (name for name, (_, kind, default) in places.items() if default is None)
    return broken + [name for name in needed if "VAR" not in places[name][1] and name[0] != "_"]


def test_a_changed_signature_is_seen():
    x, y = ["x", "POSITIONAL_OR_KEYWORD", None], ["y", "POSITIONAL_OR_KEYWORD", "1"]
    assert breaks([x], [x, y]) == []
    assert breaks([x, y], [x]) == breaks([x, y], [x, [*y[:2], "2"]]) == ["y"]
    assert breaks([x], [y, x]) == breaks([], [x]) == ["x"]


def test_names_and_arguments():
    now = surface.signatures(RELEASED["signatures"])
    called = {name: old for name, old in RELEASED["signatures"].items() if old is not None}
    assert {name: lost for name, old in called.items() if (lost := breaks(old, now[name]))} == {}


def test_commands_and_flags():
    now = surface.flags()
    assert all(set(flags) <= set(now[command]) for command, flags in RELEASED["flags"].items())


def test_keys_with_their_defaults_and_words():
    now = surface.keys()
    for key, (default, words) in RELEASED["keys"].items():
        assert now[key][0] == default and set(words) <= set(now[key][1]), key


@pytest.mark.parametrize("name", ["config.yaml", "tuned.yaml"])
def test_its_configs_load_with_their_values(name):
    loaded = config_file.load(STORED / name).model_dump(mode="json")
    for section, values in yaml.safe_load((STORED / name).read_text()).items():
        assert {key: loaded[section][key] for key in values} == values


def test_its_sweep_resumes_with_nothing_to_measure(overlap_command, tmp_path):
    for name in ("config.yaml", "points.jsonl"):
        shutil.copy(STORED / name, tmp_path)
    with (
        mock.patch.object(runner.setting, "card", return_value="x86_64 CPU"),
        mock.patch.object(runner, "_Bench", side_effect=AssertionError),
    ):
        status, output, _ = overlap_command("sweep", str(STORED / "config.yaml"), "--out", ".")
    lines = map(json.loads, (STORED / "points.jsonl").read_text().splitlines())
    steps = [line["times"]["overlapped"]["median"] for line in lines if line["times"]]
    assert status == 0 and len(steps) == 2
    assert all(f"{ms:.2f}" in output for ms in steps) and (tmp_path / "report.html").exists()


def fields(value, path=""):
    """The path of each, with a list's members by their names."""
    if isinstance(value, list):
        value = {one.get("name", ""): one for one in value if isinstance(one, dict)}
    if not isinstance(value, dict):
        return {path}
    return {path}.union(*(fields(part, f"{path}/{key}") for key, part in value.items()))


def test_a_reader_of_its_bench_json_finds_every_field(overlap_command, tmp_path):
    assert overlap_command("bench", str(STORED / "tuned.yaml"), "--out", ".")[0] == 0
    old, new = (json.loads((folder / "bench.json").read_text()) for folder in (STORED, tmp_path))
    assert new["version"] == old["version"]
    assert fields(old) - fields(new) == set()


def test_a_routing_trace_as_it_recorded_them(tmp_path):
    ids = np.array([[[0, 3], [2, 1]], [[7, 4], [5, 6]]], np.int16)
    np.savez_compressed(tmp_path / "trace.npz", version=1, experts=8, ids=ids)
    config = Config().updated(
        {"bench.routing": str(tmp_path / "trace.npz"), "bench.routing_layer": 1}
    )
    assert routing.read_trace(config).tolist() == ids[1].tolist()
