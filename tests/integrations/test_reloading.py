"""A trainer's resume and its best model overwrite the weights that the optimizer holds."""

import pytest
import torch
import transformers

import overlap
from overlap._torch_private import writes_to
from overlap.errors import CheckpointError
from overlap.integrations.hf.reloading import reload
from overlap.integrations.wrapped import unwrap
from tests.integrations.families import TEXT, mine, stock
from tests.integrations.models import WRAPPERS, weights
from tests.integrations.test_loading import EXACTLY, counting_reads, save_without, stored_bytes
from tests.integrations.test_lora import adapted
from tests.ranks import shared_runtime


def scorer(seed):
    """Of another class than its config's model type has by default."""
    config = stock("qwen3_moe").config
    torch.manual_seed(seed)
    return transformers.Qwen3MoeForSequenceClassification(config)


def overwritten(folder, device, wrapper):
    runtime = shared_runtime(device=device)
    model = unwrap(WRAPPERS[wrapper](overlap.parallelize(scorer(1), runtime), runtime))
    before = {parameter: writes_to(parameter) for parameter in model.parameters()}
    with torch.no_grad():
        model(mine(TEXT, runtime))
    with counting_reads() as sizes:
        reload(model, folder)
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert all(writes_to(parameter) > writes for parameter, writes in before.items())
    return sum(sizes), weights(model)


@pytest.mark.parametrize(("wrapper", "dense_share"), [("ddp", 1), ("fsdp", 0.5)])
def test_each_rank_reads_its_part_in_place(pools, device, tmp_path, wrapper, dense_share):
    (reference := scorer(2)).save_pretrained(tmp_path)
    experts, rest = stored_bytes(tmp_path)
    for count, loaded in pools(2, device).run(overwritten, tmp_path, device, wrapper):
        assert count == experts / 2 + rest * dense_share
        torch.testing.assert_close(loaded, weights(reference), **EXACTLY)


def refused(folder, words):
    model = overlap.parallelize(stock("qwen3_moe"), shared_runtime(device="cpu"))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(3)
    with pytest.raises(CheckpointError, match=words):
        reload(model, folder)
    assert all((tensor == 3).all() for tensor in weights(model).values())


def test_files_of_another_model_change_nothing(pools, tmp_path):
    save_without(tmp_path / "less", "lm_head")
    pools(2, "cpu").run(refused, tmp_path / "less", "the files have no lm_head.weight")
    config = stock("qwen3_moe").config
    config.moe_intermediate_size *= 2
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "wider")
    pools(2, "cpu").run(refused, tmp_path / "wider", r"experts\.\w+ is \[.*\] in the files")


@pytest.mark.parametrize(("saved", "wanted"), [("dense", "seven"), ("seven", "dense")])
def test_adapters_of_other_layers_are_refused(tmp_path, saved, wanted):
    adapted("qwen3_moe", saved).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"only one of them has .*lora_"):
        reload(adapted("qwen3_moe", wanted, shared_runtime(device="cpu")), tmp_path)
