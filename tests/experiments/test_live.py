"""`overlap.tune` and `overlap.sweep` on a step of the user's."""

import csv
import random
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import overlap
from overlap.config import KNOBS
from overlap.errors import ConfigError, InputError
from overlap.experiments.bench.harness import Harness
from overlap.experiments.bench.table import Timing
from tests.cli.nodes import ENVIRONMENT
from tests.integrations.loops import batches, make, square
from tests.integrations.models import WRAPPERS, gradients, weights
from tests.ranks import new_runtime
from tests.test_examples import examples, run

pytestmark = pytest.mark.filterwarnings("ignore:each budget has streams")
BRIEFLY = {"rounds": 1, "seconds": 0}


def model_and_step(runtime, wrapper="none"):
    """With dropout, routers that count their loads, and a buffer that each pass moves."""
    model = make(runtime, layers=1).append(nn.BatchNorm1d(16, device=runtime.device))
    model, data = WRAPPERS[wrapper](model, runtime), batches(runtime, (9, 14))

    def step():
        scale = 1 + random.random() + np.random.rand()
        return overlap.forward_backward(model, lambda x: square(model, x * scale), data)

    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    return model, step


def train(model, step):
    optimizer, seen = torch.optim.SGD(overlap.param_groups(model), lr=0.1), []
    for _ in range(2):
        seen += [step(), gradients(model)]
        optimizer.step()
        optimizer.zero_grad()
    return seen, weights(model)


def fastest_at(chunks):
    """Every candidate runs in its check, and gets a made-up time."""

    def timed(_, variants, rounds):
        cost = {name: abs(one.chunks - chunks) + 1 for name, (one, _) in variants.items()}
        return {name: Timing.of([ms]) for name, ms in cost.items()}

    return mock.patch.object(Harness, "time", timed)


def trains_as_if_never_tuned(settings, folder, wrapper, steps_before=0, **more):
    with new_runtime(**settings, **more) as runtime:
        model, step = model_and_step(runtime, wrapper)
        for _ in range(steps_before):  # whose gradients and loads have to be kept
            step()
        with fastest_at(2):
            best = overlap.tune(step, runtime, out=folder)
        assert best["chunks"] == 2 and best == runtime.config.model_dump(include=set(KNOBS))
        got, tuned = train(model, step), runtime.config
    with overlap.Runtime.from_yaml(folder / "tuned.yaml") as runtime:
        assert runtime.config == tuned
        model, step = model_and_step(runtime, wrapper)
        runtime.configure(chunks=4 if steps_before else 2)
        for _ in range(steps_before):
            step()
        runtime.configure(**best)
        torch.testing.assert_close(got, train(model, step), rtol=0, atol=0)


@pytest.mark.quick(settings="peer", wrapper="fsdp")
@pytest.mark.parametrize(("wrapper", "steps_before"), [("ddp", 0), ("fsdp", 1)])
def test_training_after_tune_has_the_bits_of_its_settings(
    on_ranks, tmp_path, wrapper, steps_before
):
    on_ranks(2, trains_as_if_never_tuned, tmp_path, wrapper, steps_before)


@pytest.mark.quick(wrapper="ddp", steps_before=0)
@pytest.mark.parametrize(
    ("wrapper", "steps_before", "ep_size"), [("ddp", 0, 4), ("ddp", 1, 2), ("fsdp", 0, 2)]
)
def test_the_same_on_four_ranks(pools, tmp_path, wrapper, steps_before, ep_size):
    """From three ranks on, a sum depends on a gradient's place in DDP's buckets."""
    arguments = ({"device": "cpu"}, tmp_path, wrapper, steps_before)
    pools(4, "cpu").run(trains_as_if_never_tuned, *arguments, ep_size=ep_size)


def test_the_same_in_a_mirror(device, tmp_path):
    trains_as_if_never_tuned({"device": device, "mirror": 2}, tmp_path, "none", 1)


@pytest.mark.slow
def test_a_first_call_leaves_the_random_state_alone(tmp_path):
    code = f"""
import random, torch, overlap
runtime = overlap.Runtime(device="cpu", mirror=2)
layer, state = overlap.MoE(8, 8, 4, 2, runtime), random.getstate()
overlap.tune(lambda: layer(torch.ones(4, 8)), runtime, out={str(tmp_path)!r}, seconds=1e-9)
assert random.getstate() == state
"""
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)


def one_rank_runs_out(settings, folder, wrapper, where, **more):
    """After the last exchange of a pass, so that the others go on to a collective."""

    def tight(*_):
        if runtime.rank == 1 and runtime.config.chunks == 2:
            raise torch.OutOfMemoryError("no room")

    def logged_step():
        loss = sum(step())
        if where == "logging":
            tight()
        dist.all_reduce(loss)

    with new_runtime(**settings, **more, timeout=20) as runtime:
        want = train(*model_and_step(runtime, wrapper))
        model, step = model_and_step(runtime, wrapper)
        dense = next(m for name, m in model.named_modules() if name.endswith("dense"))
        if where == "forward":
            dense.register_forward_hook(tight)
        if where == "backward":
            dense.register_full_backward_hook(tight)
        rows = overlap.sweep(logged_step, runtime, {"chunks": [2, 3]}, out=folder, **BRIEFLY)
        torch.testing.assert_close(train(model, step), want, rtol=0, atol=0)
    assert [(row["error"], "step_ms" in row) for row in rows] == [
        ("rank 1: no room", False),
        (None, True),
    ]


def without_fsdps_own_reset(folder):
    """As on torch 2.11."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state", raising=False)
        one_rank_runs_out({"device": "cpu"}, folder, "fsdp", "backward")


def test_fsdp_reduces_again_after_a_backward_that_raised(pools, tmp_path):
    pools(2, "cpu").run(without_fsdps_own_reset, tmp_path)


@pytest.mark.quick(settings="peer", wrapper="ddp", where="backward")
@pytest.mark.parametrize("where", ["forward", "backward", "logging"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_point_that_fails_on_one_rank_is_recorded(on_ranks, tmp_path, wrapper, where):
    on_ranks(2, one_rank_runs_out, tmp_path, wrapper, where)
    assert "rank 1: no room" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_same_where_another_expert_group_sees_no_failure(pools, tmp_path, wrapper):
    pools(4, "cpu").run(
        one_rank_runs_out, {"device": "cpu"}, tmp_path, wrapper, "backward", ep_size=2
    )


@pytest.fixture
def mirror(device):
    with new_runtime(device=device, mirror=2, transport="peer") as runtime:
        layer = overlap.MoE(16, 8, 4, 2, runtime)
        x = torch.randn(32, 16, device=runtime.device)
        yield runtime, layer, lambda: layer(x).sum().backward()


def test_a_sweep_over_links_from_a_file(mirror, tmp_path, capsys):
    (runtime, _, step), file = mirror, tmp_path / "grid.yaml"
    file.write_text("bench: {rounds: 1, seconds: 0}\nsweep: {runtime.link_gb_s: [PCIe4, 0.001]}")
    before, sent = runtime.config, sum(runtime.counters.bytes_sent.values())
    step()
    wire_ms = (sum(runtime.counters.bytes_sent.values()) - sent) / 0.001e6
    fast, slow = overlap.sweep(step, runtime, file, out=tmp_path)

    assert runtime.config == before and "calls step many times" in capsys.readouterr().out
    assert fast["bound_ms"] == pytest.approx(fast["compute_ms"])
    assert slow["bound_ms"] == pytest.approx(max(wire_ms, slow["compute_ms"]))
    assert slow["step_ms"] > wire_ms > 1
    with (tmp_path / "results.csv").open() as table:
        assert [row["runtime.link_gb_s"] for row in csv.DictReader(table)] == ["25", "0.001"]
    plot = (tmp_path / "report.html").read_text().split("</svg>")[0]
    assert all(f">{word}" in plot for word in ("Best budget", "bound", "pcie4"))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "grid must give some keys"),
        ({"chunks": 2}, "chunks: needs one list of values"),
        ({"chunks": []}, "chunks"),
        ({"chunk": [2]}, "did you mean .*chunks"),
        ({"chunks": [2, 0]}, "chunks: must be greater"),
        ({"mirror": [2, 4]}, "mirror: cannot change in a live runtime"),
        ({"bench.tokens": [8]}, "bench.tokens: cannot be swept on a step"),
        ({"link_gb_s": ["nvlink"]}, "one of pcie4, pcie5, 400g, h800_nvlink, h100_nvlink"),
        ("missing.yaml", "missing.yaml"),
    ],
    ids=str,
)
def test_a_wrong_grid_is_refused_before_the_first_step(mirror, tmp_path, grid, message):
    step = mock.Mock()
    with pytest.raises(ConfigError, match=message):
        overlap.sweep(step, mirror[0], grid, out=tmp_path / "out")
    assert not step.called and not (tmp_path / "out").exists()


def test_a_step_that_cannot_be_tuned_leaves_the_runtime_as_it_was(mirror, tmp_path):
    runtime, layer, step = mirror
    before = runtime.config
    with pytest.raises(InputError, match="step must be a function of no arguments"):
        overlap.tune(step(), runtime)
    with pytest.raises(InputError, match="runtime"):
        overlap.tune(step, layer)
    for wrong, message in ((lambda: None, "calls no layer"), (lambda x: x, "missing 1 required")):
        with pytest.raises(overlap.OverlapError, match=message):
            overlap.tune(wrong, runtime, out=tmp_path)
    first = layer.experts.down_proj.grad.clone()
    step()
    assert runtime.config == before
    torch.testing.assert_close(layer.experts.down_proj.grad, 2 * first)


def test_a_step_with_an_optimizer_gets_a_warning(mirror, tmp_path):
    runtime, layer, step = mirror
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-6)
    with fastest_at(2), pytest.warns(UserWarning, match="the weights have been trained"):
        overlap.tune(lambda: (step(), optimizer.step()), runtime, out=tmp_path, seconds=1e-9)


@pytest.mark.slow
def test_the_manuals_examples(device, tmp_path, monkeypatch):
    """With real times, and on a GPU real budgets."""
    monkeypatch.chdir(tmp_path)
    with overlap.Runtime(device=device, mirror=2) as runtime:
        model = overlap.MoE(64, 32, 4, 2, runtime)
        model.register_forward_hook(lambda _, __, y: SimpleNamespace(loss=y.sum()))
        parts = [{"x": torch.randn(64, 64, device=runtime.device)}] * 2
        code = "\n".join(examples("docs/experiments.md"))
        names = run(code, runtime=runtime, model=model, microbatches=parts)
        assert runtime.config == runtime.config.changed(names["best"])
    granted = [4, 8, 20] if device == "cuda" else [0] * 3
    assert [row["comm_sms"] for row in names["rows"]] == granted
    assert 0 < names["trace"].summary.exposed_ms < names["trace"].summary.step_ms
