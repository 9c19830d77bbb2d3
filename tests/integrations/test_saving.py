"""What `save_pretrained` writes, and how the weights reach rank 0."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import overlap
from overlap.errors import CheckpointError
from overlap.integrations.hf import boxes, gathering, weight_files
from tests.disk import contents, room_for
from tests.integrations.families import stock
from tests.integrations.models import WRAPPERS
from tests.ranks import shared_runtime


def spread(family, wrapper, device="cpu"):
    runtime = shared_runtime(device=device, ep_size=2)
    return WRAPPERS[wrapper](overlap.parallelize(stock(family), runtime), runtime)


def save(folder, family, wrapper, device, **options):
    """The bytes of each part that this rank has received."""
    model = spread(family, wrapper, device)
    with (
        mock.patch.object(boxes, "BLOCK_NUMBERS", 700),
        mock.patch.object(dist, "recv", wraps=dist.recv) as received,
    ):
        overlap.save_pretrained(model, folder, **options)
    return [call.args[0].nbytes for call in received.call_args_list]


@pytest.mark.parametrize(
    ("family", "size", "wrapper", "options"),
    [
        ("mixtral", 2, "ddp", {"variant": "mine"}),
        ("qwen3_moe", 4, "ddp", {"save_original_format": False, "max_shard_size": "40KB"}),
        ("granitemoe", 4, "fsdp", {}),
    ],
)
def test_the_files_are_those_of_transformers(
    pools, device, tmp_path, family, size, wrapper, options
):
    stock(family).save_pretrained(tmp_path / "stock", **options)
    first, *others = pools(size, device).run(
        save, tmp_path / "ours", family, wrapper, device, **options
    )
    assert contents(tmp_path / "ours") == contents(tmp_path / "stock")
    assert 0 < max(first) <= 700 * 4 and not any(others)


def save_given_state(folder):
    model = spread("granitemoe", "fsdp")
    model.save_pretrained(folder, state_dict={k: -v for k, v in model.state_dict().items()})
    model.save_pretrained(folder / "own", state_dict=model.state_dict())


def test_a_given_state_dict_may_hold_the_ranks_parts(pools, tmp_path):
    pools(2, "cpu").run(save_given_state, tmp_path / "ours")
    stock("granitemoe").save_pretrained(tmp_path / "stock")
    assert contents(tmp_path / "ours" / "own") == contents(tmp_path / "stock")
    got, want = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock"))
    assert all(torch.equal(got[name], -value) for name, value in want.items())


def fail_to_save(folder, fault):
    model, rank = spread("olmoe", "fsdp"), dist.get_rank()
    faults = {
        ("disk", 0): lambda: room_for(50_000),
        ("memory", 1): lambda: mock.patch.object(gathering, "_own_part", side_effect=MemoryError),
    }
    with pytest.raises(CheckpointError) as caught, faults.get((fault, rank), nullcontext)():
        overlap.save_pretrained(model, folder / "old")
    overlap.save_pretrained(model, folder / "again")
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "words"), [("disk", "File too large"), ("memory", "rank 1 could not send")]
)
def test_a_failure_halfway_reaches_every_rank_and_loses_nothing(pools, tmp_path, fault, words):
    stock("mixtral").save_pretrained(tmp_path / "old")
    stock("olmoe").save_pretrained(tmp_path / "stock")
    before = contents(tmp_path / "old")
    for message in pools(2, "cpu").run(fail_to_save, tmp_path, fault):
        assert words in message
    assert contents(tmp_path / "old") == before
    assert contents(tmp_path / "again") == contents(tmp_path / "stock")


def test_safetensors_reads_tensors_of_any_shape_and_width(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
        "empty": torch.zeros(0, 3),
        "turned": torch.arange(6).view(2, 3).T,
    }
    weight_files.write_weights(tensors, path := str(tmp_path / "model.safetensors"))
    ours = {name: t.compute() for name, t in weight_files.open_weights(path, True).items()}
    for read in (load_file(path), ours):
        torch.testing.assert_close(read, tensors, rtol=0, atol=0)
