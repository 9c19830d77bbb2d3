"""`model.transformers`, in every command."""

import json
import socket
from pathlib import Path
from unittest import mock

import pytest
import transformers

import overlap
from overlap import config_file
from overlap.config import Config
from overlap.experiments import named_model
from overlap.experiments.bench.model_step import ModelStep
from overlap.experiments.sweep.results import Log
from tests.cli.test_commands import ROOT, curve
from tests.ranks import new_runtime
from tests.test_scripts import script

SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 5}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "mixtral": {"num_local_experts": 8},
    "llama": {},
}
QUICK = ["model.layers=1", "bench.tokens=8", "train.seq_len=8", "bench.rounds=1", "bench.seconds=0"]


def saved(folder, family="qwen3_moe"):
    """A folder with a config, and no weights."""
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    config.save_pretrained(folder / family)
    return str(folder / family)


@pytest.mark.parametrize(
    ("file", "sizes", "layers", "billions"),
    [
        ("qwen3_30b_a3b", (2048, 768, 128, 8), 48, 30.5),
        ("gpt_oss_20b", (2880, 2880, 32, 4), 24, 20.9),
        ("mixtral_8x7b", (4096, 14336, 8, 2), 32, 46.7),
    ],
)
def test_a_shipped_model_has_its_published_size_with_no_network(file, sizes, layers, billions):
    config = config_file.load(ROOT / f"configs/models/{file}.yaml")
    with mock.patch.object(socket.socket, "connect", side_effect=AssertionError) as connect:
        assert tuple(named_model.sized(config).values_of(named_model.SIZES).values()) == sizes
        whole = config.updated({"model.layers": layers, "model.vocab_size": None}).model
        count = sum(p.numel() for p in named_model._skeleton(whole).parameters())
    assert round(count / 1e9, 1) == billions and not connect.called


def test_one_command_from_a_name_to_a_report(overlap_command, device, tmp_path):
    name = [f"model.transformers={saved(tmp_path)}", f"runtime.device={device}", "runtime.chunks=2"]
    links = "sweep.runtime.link_gb_s=[400g, H100 NVLink]"
    with mock.patch.object(named_model, "build", wraps=named_model.build) as build:
        status, output, _ = overlap_command("sweep", *name, *QUICK, links, "--out=o")
    assert status == 0 and build.call_count == 1 and "The weights are random" in output
    points = list(Log(Path("o")).ended.values())
    assert [point.sweep["runtime.link_gb_s"] for point in points] == [50, 360]
    assert {"other layers", "experts 1"} <= {span.name for span in points[0].timeline}
    page = Path("o/report.html").read_text()
    assert "qwen3_moe, cut to 1 layer," in page and "The best budget for each link" in page
    assert "For runtime.link_gb_s=50 (pcie5, 400g)" in page


@pytest.mark.quick(family="gpt_oss")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "mixtral"])
def test_bench_and_tune(overlap_command, device, tmp_path, family):
    name = [f"model.transformers={saved(tmp_path, family)}", f"runtime.device={device}", *QUICK]
    assert overlap_command("bench", *name, "bench.tables=[step, local]", "--out=o")[0] == 0
    tables = json.loads(Path("o/bench.json").read_text())["points"][0]["tables"]
    rows = [[row["name"] for row in table["rows"]] for table in tables]
    assert rows == [["compute", "serial", "overlapped"], ["local", "step", "plain loop"]]
    assert overlap_command("tune", *name, "tune.seconds=1e-9", "--out=o")[0] == 0
    assert config_file.load("o/tuned.yaml").model.transformers.endswith(family)


def test_a_setting_that_spoils_the_gradients_is_found(tmp_path):
    changes = {"model.transformers": saved(tmp_path), "bench.tokens": 8, "train.seq_len": 8}
    with new_runtime(device="cpu", mirror=2) as runtime:
        subject = ModelStep(Config().updated(changes | {"model.layers": 1}), runtime)
        subject.expect()
        subject.check()
        subject.model.module.model.layers[0].mlp.experts.down_proj.register_hook(lambda g: 2 * g)
        with pytest.raises(overlap.OverlapError, match=r"the gradient of .*experts\.down_proj"):
            subject.check()


@pytest.mark.quick(wrapper="ddp")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_it_trains_alike_on_any_number_of_ranks(pools, tmp_path, wrapper):
    changes = {"model.transformers": saved(tmp_path), "model.layers": 1, "train.wrapper": wrapper}
    changes |= {"train.steps": 5, "train.seq_len": 16, "train.lr": 0.02}
    alone = curve({"device": "cpu"}, changes)
    assert alone[-2] < 0.8 * alone[0]
    assert (
        pools(2, "cpu").run(curve, {"device": "cpu"}, changes) == [pytest.approx(alone, 2e-3)] * 2
    )


@pytest.mark.parametrize(
    ("command", "family", "setting", "message"),
    [
        ("sweep", None, "model.layers=1", "is a folder with no config.json"),
        ("sweep", "llama", "model.layers=1", "has no experts"),
        ("bench", "mixtral", "model.top_k=3", "model.top_k: model.transformers has its own"),
        ("sweep", "mixtral", "sweep.bench.skew=[1, 2]", "changes no measurement"),
        ("tune", "mixtral", "bench.tokens=12", "must be a multiple of train.seq_len"),
        ("sweep", "mixtral", "runtime.mirror=3", "8 experts cannot be divided evenly"),
        ("train", "mixtral", "model.vocab_size=100", "bytes need at least 256"),
    ],
)
def test_mistakes(overlap_command, tmp_path, command, family, setting, message):
    name = f"model.transformers={saved(tmp_path, family) if family else tmp_path}"
    status, output, errors = overlap_command(command, name, *QUICK, "runtime.device=cpu", setting)
    assert status != 0 and message in output + errors and "Traceback" not in errors


@pytest.mark.slow
def test_the_script_that_checks_the_search(device, tmp_path):
    small = [f"model.transformers={saved(tmp_path)}", f"runtime.device={device}", *QUICK]
    small += ["train.microbatches=2", "--rates=50"]
    if device == "cuda":  # the whole grid takes minutes
        small += ["--only", "exposed", "faults", "leaks"]
    config = ROOT / "configs/models/qwen3_30b_a3b.yaml"
    with mock.patch("sys.exit") as leave, mock.patch.dict("os.environ"):
        output = script("check_model_search.py", tmp_path, config, *small)
    assert leave.call_args.args[0] == ("MISSED" in output) and output.count("; off by ") == 4
    for target in ("a slow host", "a hot rank 7", "100 changes added 0 streams"):
        assert f"ok at 50 GB/s: {target}" in output
    if device == "cpu":
        again = [tmp_path / "again", config, *small, "--only=search", f"--swept={tmp_path}"]
        with mock.patch("sys.exit"), mock.patch.dict("os.environ"):
            output = script("check_model_search.py", *again)
        assert "0 of the sweep's 3 points" in output and "overlap.sweep calls" not in output
