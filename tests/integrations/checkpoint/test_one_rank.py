"""Saving as programs for plain DDP do: on rank 0 alone, or in a forked child."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.errors import CheckpointError
from tests.disk import contents, room_for
from tests.integrations.checkpoint.common import filled, load, save
from tests.integrations.families import stock
from tests.integrations.models import make, weights
from tests.ranks import new_runtime, shared_runtime


def through_torch_save(folder, wrapper):
    runtime = shared_runtime(device="cpu")
    saved, loaded = make(runtime, wrapper, 0), make(runtime, wrapper, 1)
    torch.save(saved.state_dict(), folder / f"{runtime.rank}.pt")
    dist.barrier()
    if runtime.rank == 1:
        with pytest.raises(CheckpointError, match=r"another rank's experts.*save_checkpoint"):
            loaded.load_state_dict(torch.load(folder / "0.pt", weights_only=False))
    loaded.load_state_dict(torch.load(folder / f"{runtime.rank}.pt", weights_only=False))
    torch.testing.assert_close(weights(loaded), weights(saved), rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_state_dict_loads_only_on_the_rank_that_saved_it(pools, tmp_path, wrapper):
    pools(2, "cpu").run(through_torch_save, tmp_path, wrapper)


def call(name, folder, model):
    arguments = (model, folder) if name == "save_pretrained" else (folder, model)
    getattr(overlap, name)(*arguments)


def method(name, folder, model):
    getattr(model, name)(folder)


def alone_then_together(folder, name, call):
    with new_runtime(device="cpu", timeout=2) as runtime:
        model = overlap.parallelize(stock("olmoe"), runtime)
        if runtime.rank == 0:
            advice = rf"rank 1 did not call {name} .* Call overlap\.{name} on every rank"
            with pytest.raises(CheckpointError, match=advice):
                call(name, folder, model)
            assert not os.listdir(folder)
        dist.barrier()
        call(name, folder, model)
        assert os.listdir(folder)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("name", "how"),
    [("save_checkpoint", call), ("save_pretrained", call), ("save_pretrained", method)],
)
def test_a_save_on_one_rank_names_the_mistake(pools, tmp_path, name, how):
    pools(2, "cpu").run(alone_then_together, tmp_path, name, how)


def alone_at_the_end(folder):
    with new_runtime(device="cpu", timeout=50) as runtime:
        layer, start = overlap.MoE(8, 8, 4, 2, runtime), time.monotonic()
        if runtime.rank == 0:
            with pytest.raises(CheckpointError, match=r"rank 1 closed .* on every rank"):
                overlap.save_checkpoint(folder, layer)
    return time.monotonic() - start


@pytest.mark.timeout(60)
def test_ranks_that_have_left_are_not_waited_for(pools, tmp_path):
    assert max(pools(2, "cpu").run(alone_at_the_end, tmp_path)) < 50
    pools(2, "cpu").run(save, tmp_path, 1)
    assert load(tmp_path) == 1
    (later := tmp_path / "later").mkdir()  # the failed meeting must not count for this one
    pools(2, "cpu").run(alone_then_together, later, "save_checkpoint", call)


def save_while_the_other_loads(folder):
    layer = filled(1)
    with pytest.raises(CheckpointError, match="called save_checkpoint, but rank 1 load_checkpoint"):
        call("load_checkpoint" if dist.get_rank() else "save_checkpoint", folder, layer)


@pytest.mark.timeout(60)
def test_one_rank_saves_while_the_other_loads(pools, tmp_path):
    pools(2, "cpu").run(save_while_the_other_loads, tmp_path)


def in_a_forked_child(folder):
    layer = overlap.MoE(8, 8, 4, 2, shared_runtime(device="cpu", transport="peer"))
    layer(torch.ones(4, 8))
    if (child := os.fork()) == 0:
        try:
            assert layer.state_dict().keys() == dict(layer.named_parameters()).keys()
            layer.experts.runtime.check()
            with pytest.raises(CheckpointError, match="a forked process is not one of the ranks"):
                overlap.save_checkpoint(folder, layer)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_state_dict_in_a_forked_child(pools, tmp_path):
    assert pools(2, "cpu").run(in_a_forked_child, tmp_path) == [0, 0]


def test_save_pretrained_without_room_keeps_the_last_model(tmp_path):
    model = overlap.parallelize(stock("olmoe"), shared_runtime(device="cpu"))
    overlap.save_pretrained(model, tmp_path, max_shard_size="20KB")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="File too large"), room_for(5000):
        overlap.save_pretrained(model, tmp_path)
    assert contents(tmp_path) == before


def test_save_pretrained_leaves_no_stale_weights(tmp_path):
    model = overlap.parallelize(stock("olmoe"), shared_runtime(device="cpu"))
    overlap.save_pretrained(model, tmp_path, variant="old")
    (tmp_path / "notes.txt").write_text("mine")
    others = set(os.listdir(tmp_path))
    for size in ("1GB", "20KB", "1GB"):
        torch.nn.init.normal_(model.lm_head.weight)
        overlap.save_pretrained(model, tmp_path, max_shard_size=size)
        assert torch.equal(
            type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight
        )
    assert set(os.listdir(tmp_path)) == {*others, "model.safetensors"}
