"""Config files as people write them."""

from pathlib import Path

import pytest
import torch

import overlap
from overlap import config_file
from overlap.cli.job import DEFAULTS
from overlap.config import Config, ModelConfig
from overlap.errors import ConfigError

CONFIGS = Path(__file__).parents[1] / "configs"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *overrides):
        Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return config_file.load("c.yaml", overrides)

    return run


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        ("train: {lr: 3e-4}", {"train.lr": 0.0003}),
        ("runtime: {partition: off}", {"runtime.partition": "off"}),
        ("runtime: {partition: false}", {"runtime.partition": "off"}),
        ('runtime: {comm_sms: "12"}', {"runtime.comm_sms": 12}),
        ("runtime: {comm_sms: 010}", {"runtime.comm_sms": 10}),
        ("model: {dtype: BF16}", {"model.dtype": "bf16"}),
        ("model: {dtype: bfloat16}", {"model.dtype": "bf16"}),
        ("model: {dtype: torch.float32}", {"model.dtype": "fp32"}),
        ("train: {seq_len: 8_192, steps: 1e3}", {"train.seq_len": 8192, "train.steps": 1000}),
        ("train: {text: 2024}", {"train.text": "2024"}),
        ("bench: {tables: step}", {"bench.tables": ["step"]}),
        (b"\xef\xbb\xbftrain:\r\n  steps: 7\r\n", {"train.steps": 7}),
        ("train: {steps: 7}".encode("utf-16"), {"train.steps": 7}),
        ("train: {steps: 7}".encode("utf-16-le"), {"train.steps": 7}),
        ("# caf\xe9\rtrain:\r  steps: 7".encode("utf-32-be"), {"train.steps": 7}),
        ('{"train":{"steps":7,"lr":1e-3,"text":null}}', {"train.steps": 7, "train.lr": 0.001}),
        ("runtime: {mirror: None}\ntrain: {text: 'none'}", {"train.text": "none"}),
        ("train: {text: 'a\xa0b'}  # \u201cc\u201d", {"train.text": "a\xa0b"}),
        ("train:\n  text: C:\\temp\\new.txt", {"train.text": "C:\\temp\\new.txt"}),
        ("model: {top_k: &n 3}\nruntime: {chunks: *n}", {"model.top_k": 3, "runtime.chunks": 3}),
        (
            "base: &base {chunks: 2, comm_sms: 6}\nruntime:\n  chunks: 8\n  <<: *base",
            {"runtime.chunks": 8, "runtime.comm_sms": 6},
        ),
        ("runtime: {<<: [{chunks: 2}, {chunks: 3}]}", {"runtime.chunks": 2}),
        ("runtime:\nmodel: {}\nsweep:\n", {}),
        ("# nothing\n", {}),
    ],
)
def test_means_what_the_writer_meant(load, content, meant):
    assert load(content) == Config().updated(meant)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "runtime:\n  comm_sm: 4",
            "c.yaml:2: runtime.comm_sm: unknown key; did you mean comm_sms?",
        ),
        ("\nrunitme: {}", "c.yaml:2: runitme: unknown key; did you mean runtime?"),
        ("model: {chunks: 4}", "c.yaml:1: model.chunks: unknown key; did you mean runtime.chunks?"),
        ("train:\n  lr: 1\n  lr: 2", "c.yaml:3: train.lr: repeats the key of line 2"),
        ("train:\n\tlr: 1", "c.yaml:2: lr: YAML does not allow a tab here; use spaces"),
        ("runtime:\n  chunks: 65", "c.yaml:2: runtime.chunks: must be less than or equal to 64"),
        ("runtime:\n  chunks: 0", "c.yaml:2: runtime.chunks: must be greater than or equal to 1"),
        (
            "runtime: {chunks: 2.5}",
            "c.yaml:1: runtime.chunks: must be auto or a valid integer, not '2.5'",
        ),
        ("runtime: {chunks: true}", "runtime.chunks: must be auto or a valid integer"),
        ("runtime: {partition: gren}", "'gren' is not one of green, cap, off; did you mean green?"),
        ("runtime: {device: gpu}", "c.yaml:1: runtime.device: must be auto, cpu, cuda or cuda:N"),
        ("train: {lr: nan}", "train.lr: must be a finite number"),
        (
            "model:\n  layers: 1\n  top_k: 9",
            "c.yaml:3: model.top_k: must be at most num_experts, 8",
        ),
        ("model:\n  dtype:", "c.yaml:2: model.dtype: has no value"),
        ("model:\n  top_k:\xa02\n  layers: 1", "c.yaml:2: this line has a no-break space"),
        ("model:\r\xa0 top_k: 2", "c.yaml:2: this line has a no-break space"),
        ("model: {}\n\ufefftrain: {}", "c.yaml:2: this line has a zero width no-break space"),
        ("train: {text: \u201ca\u201d}", "c.yaml:1: this line has a left double quotation mark"),
        ("# a\xa0b\ntrain: {lr: [1", "c.yaml:2: while parsing"),
        ('train: {text: "C:\\Users"}', "c.yaml:1: a backslash in double quotes"),
        ('train: {text: "C:\\U20240101"}', "c.yaml: a \\U escape"),
        ("train: {lr: 0,5}", "c.yaml:1: train: 0,5 may be one value or two"),
        ("sweep: {bench.tokens: [1,024]}", "sweep.bench.tokens: 1,024 may be one value or two"),
        ("sweep: {bench.skew: [1,5, 2,5]}", "sweep.bench.skew: 1,5 may be one value or two"),
        ("base: &base {chunks: 2}\nruntme: *base", "c.yaml:2: runtme: unknown key"),
        ("runtime: 4", "c.yaml:1: runtime: must be a section"),
        ("- a", "c.yaml:1: expected sections"),
        ("train: {lr: [1", "c.yaml:1: while parsing"),
        ("train: !!python/object/apply:os.getcwd []", "c.yaml:1: train: the tag"),
        (b"train: {text: caf\xe9}", "c.yaml:1: this is not UTF-8"),
        (b"a: \0", "is it a text file?"),
        (
            "sweep:\n  runtime.chunk: [1]",
            "c.yaml:2: sweep.runtime.chunk: unknown key; did you mean chunks?",
        ),
        ("sweep:\n  runtime.chunks: [1, 0]", "c.yaml:2: sweep.runtime.chunks: must be greater"),
        ("sweep:\n  sweep.x: [1]", "c.yaml:2: sweep.sweep.x:"),
        pytest.param("#" * 2**20 + "\n", "1048576 bytes at most", id="large"),
        pytest.param(BOMB, "expands to more than 20000 values", id="aliases"),
        pytest.param("a: &a [*a]", "nested more than 20 deep", id="cycle"),
        pytest.param("[" * 5000, "nested more than 20 deep", id="deep"),
        pytest.param(
            f"sweep: {{train.seed: {list(range(99))}, train.steps: {list(range(1, 99))}}}",
            "c.yaml:1: sweep: has 9702 points; the limit is 4096",
            id="sweep",
        ),
    ],
)
def test_faults_get_one_line(load, content, message):
    with pytest.raises(ConfigError) as caught:
        load(content)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_overrides_win_and_leave_the_sweep(load):
    text = "runtime: {chunks: 2, mirror: 4}\nsweep: {runtime.chunks: [1, 2], train.seed: [3, 4]}"
    config = load(text, "runtime.chunks=3", "runtime.mirror=null", "runtime.partition=off")
    points = [settings for _, settings in config_file.sweep_points(config)]
    assert [(point.runtime.chunks, point.train.seed) for point in points] == [(3, 3), (3, 4)]
    assert (config.runtime.mirror, config.runtime.partition) == (None, "off")
    with pytest.raises(ConfigError, match=r"^command line: train\.step: unknown key"):
        load(text, "train.step=3")


@pytest.mark.parametrize(
    ("argument", "meant"),
    [
        ("train.text=part #1.txt", {"train.text": "part #1.txt"}),
        ("train.text=#1", {"train.text": "#1"}),
        ("train.text=[old] a: b.txt", {"train.text": "[old] a: b.txt"}),
        ("train.text='null'", {"train.text": "null"}),
        ("train.text=None", {"train.text": None}),
        ("train.steps = 7\r", {"train.steps": 7}),
        ("train={steps: 7}", {"train.steps": 7}),
        ("sweep.bench.tokens=[8,192]", {"sweep.bench.tokens": ["8", "192"]}),
    ],
)
def test_an_argument_changes_what_it_names(load, argument, meant):
    text = "train: {text: a.txt, lr: 1}"
    assert load(text, argument) == load(text).updated(meant)


def test_an_unset_shell_variable_is_not_the_default(load):
    with pytest.raises(ConfigError, match=r"^command line: train\.text: has no value"):
        load("", "train.text=")


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load_and_survive_a_round_trip(load, path):
    config = config_file.load(path)
    assert load(config_file.dump(config)) == config


def test_the_packaged_defaults_are_the_shipped_configs():
    assert (
        config_file.load(DEFAULTS / "train.yaml")
        == config_file.load(CONFIGS / "tiny.yaml")
        == Config().updated({"runtime.comm_sms": 20, "runtime.chunks": 4})
    )
    assert config_file.load(DEFAULTS / "bench_gpu.yaml") == config_file.load(
        CONFIGS / "headline.yaml"
    )


def test_auto_is_offered_where_it_would_do(load):
    assert load("runtime: {chunks: AUTO, confine_dense: off}").runtime.chunks == "auto"
    with pytest.raises(overlap.OverlapError, match="must be auto or a valid integer, not 'atuo'"):
        load("runtime: {comm_sms: atuo}")


def test_python_callers_get_the_same_checks():
    assert ModelConfig.parse({"dtype": torch.float16}).dtype == "fp16"
    with pytest.raises(overlap.OverlapError, match="comm_sm: unknown key; did you mean comm_sms"):
        overlap.Runtime(comm_sm=4)
    with overlap.Runtime.from_yaml(CONFIGS / "deepseek_v3.yaml", device="cpu") as runtime:
        assert runtime.partition.asked_sms == 20
