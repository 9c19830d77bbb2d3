"""Damaged files, pickles that would run code, and checkpoints of format version 1.

`version1/` was written by release 0.1.0 on two ranks, after two of `three_steps`.
"""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import overlap
from overlap.errors import CheckpointError
from tests.integrations.checkpoint.common import filled, load, refused, save
from tests.integrations.models import weights
from tests.ranks import shared_runtime

VERSION_1 = Path(__file__).parent / "version1"


def overwrite(path, start, content):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


def save_as_version_1(folder, state):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(state, checkpoint_id=folder / "save-1", planner=planner, no_dist=True)
    manifest = {"version": 1, "data": "save-1", "extra": {"value": 1}}
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


def entries(layer):
    return {f"model/{name}": value for name, value in layer.state_dict().items()}


@pytest.mark.parametrize("shard", ["__0_0.distcp", "__1_0.distcp"])
def test_a_zeroed_page_is_an_error_on_every_rank(pools, tmp_path, shard):
    pools(2, "cpu").run(save, tmp_path, 1)
    overwrite(tmp_path / "save-1" / shard, 2**14, bytes(4096))
    pools(2, "cpu").run(refused, tmp_path, f"{shard} is damaged")
    refused(tmp_path, f"{shard} is damaged")


def test_a_zeroed_page_in_version_1(tmp_path):
    save_as_version_1(tmp_path, entries(filled(1)))
    assert load(tmp_path) == 1
    overwrite(tmp_path / "save-1/__0_0.distcp", 2**14, bytes(4096))
    refused(tmp_path, r"__0_0\.distcp is damaged")


def test_damage_anywhere_leaves_the_optimizer_alone_too(tmp_path):
    """Its state is read while the checksums are still being checked."""
    layer, chance = filled(1, hidden=4), random.Random(0)
    saved, fresh = (torch.optim.Adam(layer.parameters()) for _ in range(2))
    layer(torch.ones(2, 4)).sum().backward()
    saved.step()
    overlap.save_checkpoint(tmp_path, layer, saved)
    shard = tmp_path / "save-1/__0_0.distcp"
    whole = shard.read_bytes()
    for at in chance.sample(range(len(whole) - 8), 60):
        overwrite(shard, at, chance.randbytes(8))
        with pytest.raises(CheckpointError, match="fail their checksum"):
            overlap.load_checkpoint(tmp_path, layer, fresh)
        assert not fresh.state
        shard.write_bytes(whole)


def test_every_block_of_a_shard_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("overlap.integrations.checkpoint.checksums.BLOCK_BYTES", 10_000)
    save(tmp_path, 1)
    assert load(tmp_path) == 1
    shard = tmp_path / "save-1/__0_0.distcp"
    whole = shard.read_bytes()
    for at in (9_999, 10_000, len(whole) - 1):
        overwrite(shard, at, bytes([whole[at] ^ 1]))
        refused(tmp_path, f"bytes {at // 10_000 * 10_000} to")
        shard.write_bytes(whole)


@pytest.mark.parametrize("name", ["checkpoint.json", "save-1/.metadata", "save-1/__0_0.distcp"])
def test_any_damage_gets_one_line_that_names_the_file(tmp_path, name):
    save(tmp_path, 1)
    path, chance = tmp_path / name, random.Random(0)
    whole = path.read_bytes()
    versions = [b"", b"[]", whole[: len(whole) // 2], whole + b"x", chance.randbytes(len(whole))]
    for at in chance.sample(range(len(whole) - 1), 25):
        versions.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for content in versions:
        path.write_bytes(content)
        refused(tmp_path, name)
    path.unlink()
    refused(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("save-1/.metadata", b""),
        ("save-1/.metadata", b"\x80\x04garbage"),
        ("save-1/.metadata", pickle.dumps([1])),
        ("save-1/.metadata", pickle.dumps(dcp.Metadata({}))),
        ("checkpoint.json", b'{"version": 1, "data": "save-1"}'),
        ("checkpoint.json", b'{"version": 1, "data": "../save-1", "extra": {}}'),
    ],
    ids=["empty", "garbage", "list", "no-shards", "no-extra", "outside"],
)
def test_a_damaged_index_of_version_1(tmp_path, name, content):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(content)
    refused(tmp_path, f"{name} is damaged")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["index", "group"])
def test_loading_runs_no_code(tmp_path, place):
    layer, ran = filled(1), tmp_path / "ran"
    groups = {f"group/{name}": {"lr": MakesAFolder(ran)} for name, _ in layer.named_parameters()}
    save_as_version_1(tmp_path, entries(layer) | groups)
    if place == "index":
        (tmp_path / "save-1/.metadata").write_bytes(pickle.dumps(MakesAFolder(ran)))
    with pytest.raises(CheckpointError, match="mkdir"):
        overlap.load_checkpoint(tmp_path, layer, torch.optim.SGD(layer.parameters()))
    assert not ran.exists()


def three_steps(folder):
    """Only the last of them: the checkpoint has the first two."""
    runtime = shared_runtime(device="cpu")
    model = overlap.replicate(overlap.MoE(4, 2, 4, 2, runtime, bias_step=0.01), runtime)
    optimizer = torch.optim.AdamW(overlap.param_groups(model))
    assert overlap.load_checkpoint(folder, model, optimizer) == {"step": 2}
    assert type(optimizer.param_groups[0]["lr"]) is np.float64
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2))
    model(x.chunk(runtime.world_size)[runtime.rank]).square().mean().backward()
    optimizer.step()
    return weights(model)


def test_version_1_goes_on_as_it_would_have(pools):
    after = json.loads((VERSION_1 / "after_step_3.json").read_text())
    for result in (three_steps(VERSION_1), *pools(2, "cpu").run(three_steps, VERSION_1)):
        torch.testing.assert_close(result, {k: torch.tensor(v) for k, v in after.items()})


def test_version_1_is_kept_and_superseded_like_any_other(tmp_path):
    save_as_version_1(tmp_path, entries(filled(1)))
    save(tmp_path, 2, keep=2)
    assert (load(tmp_path), load(tmp_path / "save-1")) == (2, 1)
    save(tmp_path, 3)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "save-3"]


def test_pytorch_itself_reads_a_save(tmp_path):
    save(tmp_path, 1)
    state = entries(filled(0))
    dcp.load(state, checkpoint_id=tmp_path / "save-1")
    torch.testing.assert_close(state, entries(filled(1)))
