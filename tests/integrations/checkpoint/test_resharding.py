import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import overlap
from overlap.errors import CheckpointError
from tests.integrations.models import batch, make, weights
from tests.ranks import shared_runtime


def trainee(settings, wrapper, seed):
    runtime = shared_runtime(**settings)
    model = make(runtime, wrapper, seed)
    optimizer = torch.optim.AdamW(overlap.param_groups(model), lr=0.01 * (1 + seed), eps=1e-3)

    def step(number):
        model(batch(runtime, number)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return weights(model)

    return model, optimizer, step


def save_and_go_on(settings, wrapper, folder):
    model, optimizer, step = trainee(settings, wrapper, seed=0)
    overlap.save_checkpoint(folder, model, optimizer)
    step(0), step(1)
    overlap.save_checkpoint(folder, model, optimizer, {"position": 2})
    return step(2)


def load_and_go_on(settings, wrapper, folder):
    model, optimizer, step = trainee(settings, wrapper, seed=1)
    assert overlap.load_checkpoint(folder, model, optimizer) == {"position": 2}
    return step(2)


@pytest.mark.parametrize("saver", ["ddp", "fsdp"])
def test_the_next_step_is_the_same_on_any_ranks(pools, device, tmp_path, saver):
    settings = {"device": device}
    unbroken = pools(2, device).run(save_and_go_on, settings, saver, tmp_path)[0]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "save-2"]
    assert unbroken["0.moe.router.bias"].abs().max() > 0
    resumed = [
        load_and_go_on(settings, "ddp", tmp_path),
        *pools(4, device).run(load_and_go_on, settings, "ddp", tmp_path),
        *pools(4, device).run(load_and_go_on, {**settings, "ep_size": 2}, "fsdp", tmp_path),
    ]
    for result in resumed:
        torch.testing.assert_close(result, unbroken, rtol=1e-3, atol=1e-5)


def numbered_experts(folder, save):
    runtime = shared_runtime(device="cpu")
    layer = overlap.MoE(8, 8, 4, 2, runtime)
    mine = overlap.runtime.sharding.local(layer.experts.down_proj.data)
    if save:
        mine.copy_(torch.arange(4.0).chunk(runtime.ep_size)[runtime.ep_rank][:, None, None])
        return overlap.save_checkpoint(folder, layer)
    overlap.load_checkpoint(folder, layer)
    return mine.mean((1, 2)).tolist()


def test_each_expert_comes_back_as_itself(pools, tmp_path):
    pools(2, "cpu").run(numbered_experts, tmp_path, save=True)
    assert numbered_experts(tmp_path, save=False) == [0, 1, 2, 3]
    assert pools(4, "cpu").run(numbered_experts, tmp_path, save=False) == [[0], [1], [2], [3]]


def refuses(folder, message):
    model, optimizer, _ = trainee({"device": "cpu"}, "ddp", seed=1)
    before = weights(model)
    with pytest.raises(CheckpointError, match=message):
        overlap.load_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


def test_a_missing_shard_is_an_error_on_every_rank(pools, tmp_path):
    pools(2, "cpu").run(save_and_go_on, {"device": "cpu"}, "ddp", tmp_path)
    max((tmp_path / "save-2").glob("*.distcp")).unlink()
    pools(2, "cpu").run(refuses, tmp_path, "shard .* is missing")


def test_what_does_not_fit_is_named(tmp_path):
    refuses(tmp_path, "cannot read .*checkpoint.json")
    model, _, _ = trainee({"device": "cpu"}, "ddp", seed=0)
    overlap.save_checkpoint(tmp_path, model)
    refuses(tmp_path, "it was saved without an optimizer")
    longer = torch.nn.Sequential(*model.module, model.module[0])
    with pytest.raises(CheckpointError, match=r"it has no model/2\."):
        overlap.load_checkpoint(tmp_path, longer)
    with pytest.raises(CheckpointError, match=r"without an optimizer; it has no model/2\."):
        overlap.load_checkpoint(tmp_path, longer, torch.optim.SGD(longer.parameters()))
    with pytest.raises(CheckpointError, match=r"the model has no model/1\."):
        overlap.load_checkpoint(tmp_path, model.module[:1])
    (tmp_path / "checkpoint.json").write_text(json.dumps({"version": 3, "data": "save-1"}))
    refuses(tmp_path, "format version 3")


def test_a_save_that_is_cut_off_leaves_the_last_one(tmp_path, monkeypatch):
    unbroken = save_and_go_on({"device": "cpu"}, "ddp", tmp_path)
    model, optimizer, _ = trainee({"device": "cpu"}, "ddp", seed=5)
    with monkeypatch.context() as patch:
        patch.setattr(dcp.FileSystemWriter, "finish", lambda *_, **__: os.stat(tmp_path / "gone"))
        with pytest.raises(CheckpointError, match="cannot save"):
            overlap.save_checkpoint(tmp_path, model, optimizer)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "save-2"]
    torch.testing.assert_close(load_and_go_on({"device": "cpu"}, "ddp", tmp_path), unbroken)


def test_extra_that_json_would_change_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="string keys"):
        overlap.save_checkpoint(tmp_path, torch.nn.Linear(2, 2), extra={"milestones": {3: 1}})


def factored_state(folder):
    runtime, results = shared_runtime(device="cpu"), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        layer = overlap.MoE(16, 8, 4, 2, runtime)
        model = torch.nn.Sequential(layer if seed else checkpoint_wrapper(layer))
        model = overlap.replicate(model, runtime)
        optimizer = torch.optim.Adafactor(overlap.param_groups(model))
        for step in range(seed, 2):
            if step == 1:
                (overlap.load_checkpoint if seed else overlap.save_checkpoint)(
                    folder, model, optimizer
                )
            model(batch(runtime, step)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights(model))
    torch.testing.assert_close(*results)


def test_adafactor_and_a_checkpointing_wrapper(pools, tmp_path):
    pools(2, "cpu").run(factored_state, tmp_path)
