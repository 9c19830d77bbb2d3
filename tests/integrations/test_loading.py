"""What `from_pretrained` reads, and what it makes of files that are damaged or lack weights."""

import io
import os
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FSDPModule

import overlap
from overlap.errors import CheckpointError, ConfigError, InputError
from overlap.integrations.hf import boxes, weight_files
from tests.integrations.families import TEXT, assert_close, mine, stock
from tests.integrations.models import gradients, weights
from tests.ranks import shared_runtime

EXACTLY = {"rtol": 0, "atol": 0}


@contextmanager
def counting_reads():
    """Gives a list with the bytes of each read of weights. Blocks are small, so they are many."""
    sizes = []

    class Counted(io.FileIO):
        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    with (
        mock.patch.object(weight_files, "open", Counted, create=True),
        mock.patch.object(boxes, "BLOCK_NUMBERS", 300),
    ):
        yield sizes


def stored_bytes(folder):
    """Those of the experts, and of the rest."""
    sizes = {k: t.nbytes for f in folder.glob("*.safetensors") for k, t in load_file(f).items()}
    experts = sum(size for key, size in sizes.items() if ".experts." in key or "put_linear" in key)
    return experts, sum(sizes.values()) - experts


def load(folder, settings=(), **options):
    with counting_reads() as sizes:
        runtime = shared_runtime(device="cpu", **dict(settings))
        model = overlap.from_pretrained(folder, runtime, **options)
    return sizes, weights(model)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss"])
def test_each_rank_reads_only_its_own_experts(pools, tmp_path, family):
    (reference := stock(family)).save_pretrained(tmp_path, max_shard_size="50KB")
    experts, rest = stored_bytes(tmp_path)
    for sizes, loaded in pools(2, "cpu").run(load, tmp_path):
        assert sum(sizes) == experts / 2 + rest and experts > rest
        assert max(sizes) <= 300 * 4
        torch.testing.assert_close(loaded, weights(reference), **EXACTLY)


def test_a_mirror_reads_one_ranks_experts(tmp_path):
    (reference := stock("qwen3_moe")).save_pretrained(tmp_path)
    converted = overlap.parallelize(reference, shared_runtime(device="cpu", mirror=4))
    (sizes, loaded), (experts, rest) = load(tmp_path, {"mirror": 4}), stored_bytes(tmp_path)
    assert sum(sizes) == experts / 4 + rest
    torch.testing.assert_close(loaded, weights(converted), **EXACTLY)


def load_sharded(folder, device, ep_size):
    runtime = shared_runtime(device=device, ep_size=ep_size)
    # As accelerate sets them for FSDP. transformers then leaves most ranks without weights.
    variables = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    with counting_reads() as sizes, mock.patch.dict(os.environ, variables):
        model = overlap.from_pretrained(folder, runtime, fully_shard=True)
    assert isinstance(model, FSDPModule) and isinstance(model.model.layers[1], FSDPModule)
    loaded = weights(model)
    model(mine(TEXT, runtime), labels=mine(TEXT, runtime)).loss.backward()
    return sum(sizes), loaded, gradients(model)


@pytest.mark.parametrize(("family", "ep_size"), [("granitemoe", 2), ("gpt_oss", 4), ("olmoe", 1)])
def test_under_fully_shard_each_rank_reads_its_share(pools, device, tmp_path, family, ep_size):
    (reference := stock(family)).save_pretrained(tmp_path)
    reference(TEXT, labels=TEXT).loss.backward()
    results = pools(4, device).run(load_sharded, tmp_path, device, ep_size)
    total = sum(stored_bytes(tmp_path))
    assert sum(count for count, _, _ in results) == total
    for count, loaded, grads in results:
        assert count == pytest.approx(total / 4, rel=0.001)  # gpt-oss has two sinks for four ranks
        torch.testing.assert_close(loaded, weights(reference), **EXACTLY)
        assert_close(grads, gradients(reference))


def test_experts_that_are_sharded_across_their_rows(pools, tmp_path):
    """One expert on each rank cannot be divided among its replicas in the first dimension."""
    config = stock("qwen3_moe").config
    config.num_experts = 2
    (reference := transformers.Qwen3MoeForCausalLM(config)).save_pretrained(tmp_path)
    for sizes, loaded in pools(4, "cpu").run(load, tmp_path, {"ep_size": 2}, fully_shard=True):
        assert sum(sizes) == pytest.approx(sum(stored_bytes(tmp_path)) / 4, rel=0.01)
        torch.testing.assert_close(loaded, weights(reference), **EXACTLY)


def test_keywords_reach_fully_shard(tmp_path):
    stock("olmoe").save_pretrained(tmp_path)
    sharding = {"mp_policy": torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16)}
    model = overlap.from_pretrained(tmp_path, shared_runtime(device="cpu"), fully_shard=sharding)
    assert (model.dtype, model(TEXT).logits.dtype) == (torch.float32, torch.bfloat16)


def adapt_too_late(folder):
    model = overlap.from_pretrained(folder, shared_runtime(device="cpu"), fully_shard=True)
    with pytest.raises(ConfigError, match=r"adapter came after fully_shard.*add the adapters"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    return [name for name, p in model.named_parameters() if p.requires_grad]


def test_adapters_after_sharding_are_refused_and_the_model_is_kept(pools, tmp_path):
    (reference := stock("olmoe")).save_pretrained(tmp_path)
    for trained in pools(2, "cpu").run(adapt_too_late, tmp_path):
        assert trained == list(dict(reference.named_parameters()))


def rewards(folder, **options):
    runtime = shared_runtime(device="cpu")
    torch.manual_seed(5)
    model = overlap.from_pretrained(folder, runtime, num_labels=1, **options)
    assert isinstance(model, transformers.Qwen3MoeForSequenceClassification)
    return model(mine(TEXT, runtime)).logits.detach()


def test_a_language_model_becomes_a_reward_model(pools, tmp_path):
    stock("qwen3_moe").save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    torch.manual_seed(5)
    expected = auto.from_pretrained(tmp_path, num_labels=1)(TEXT).logits
    for options in (
        {"model_class": auto},
        {"model_class": transformers.Qwen3MoeForSequenceClassification, "fully_shard": True},
    ):
        assert_close(torch.cat(pools(2, "cpu").run(rewards, tmp_path, **options)), expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model_class": "AutoModel"}, InputError, "model_class must be a class"),
        ({"model_class": torch.nn.Linear}, InputError, "model_class must be a class"),
        ({"model_class": transformers.AutoModelForCTC}, ConfigError, "ForCTC cannot build"),
        ({"fully_shard": "yes"}, InputError, "fully_shard must be"),
    ],
)
def test_bad_keywords_are_named(tmp_path, options, error, words):
    stock("olmoe").config.save_pretrained(tmp_path)
    with pytest.raises(error, match=words):
        load(tmp_path, **options)


def test_a_pickle_and_a_state_dict_load_too(tmp_path):
    (reference := stock("olmoe")).config.save_pretrained(tmp_path)
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    given = {"config": reference.config, "state_dict": reference.state_dict()}
    for _, loaded in (load(tmp_path), load(None, **given)):
        torch.testing.assert_close(loaded, weights(reference), **EXACTLY)


@pytest.mark.parametrize("difference", [0, 1])
def test_both_of_two_tied_weights_in_the_files(tmp_path, difference):
    (reference := stock("granitemoe")).save_pretrained(tmp_path)
    head = reference.lm_head.weight.detach() + difference
    rewrite(tmp_path, lambda stored: stored | {"lm_head.weight": head})
    model = overlap.from_pretrained(tmp_path, shared_runtime(device="cpu"))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (difference == 0)
    expected = weights(reference) | {"lm_head.weight": head}
    torch.testing.assert_close(weights(model), expected, **EXACTLY)


def rank_1_is_cut_short(whole, cut):
    runtime = shared_runtime(device="cpu")
    with pytest.raises(CheckpointError) as caught:
        load(cut if runtime.rank else whole)
    return str(caught.value), load(whole)[1]


def test_a_damaged_file_on_one_rank_is_an_error_on_all(pools, tmp_path):
    for name in ("whole", "cut"):
        (reference := stock("olmoe")).save_pretrained(tmp_path / name)
    os.truncate(tmp_path / "cut/model.safetensors", 50_000)
    results = pools(2, "cpu").run(rank_1_is_cut_short, tmp_path / "whole", tmp_path / "cut")
    assert "on rank 1" in results[0][0]
    for message, loaded_afterwards in results:
        assert "cut/model.safetensors is damaged" in message
        torch.testing.assert_close(loaded_afterwards, weights(reference), **EXACTLY)


def test_a_file_that_changes_during_the_load_is_an_error(tmp_path):
    stock("olmoe").save_pretrained(tmp_path)
    opened = weight_files.open_weights(str(tmp_path / "model.safetensors"), True)
    os.truncate(tmp_path / "model.safetensors", 5_000)
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        opened["model.norm.weight"].compute()


def ignores_our_steps(folder):
    """As a release of transformers would that has renamed its methods."""
    runtime, load = shared_runtime(device="cpu"), transformers.PreTrainedModel.from_pretrained

    def whole(kind, *args, **kwargs):
        return load.__func__(getattr(transformers, kind.__name__), *args, **kwargs)

    with (
        mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(whole)),
        pytest.warns(UserWarning, match="so each rank reads all"),
    ):
        return weights(overlap.from_pretrained(folder, runtime))


def test_reading_everything_gets_a_warning(pools, tmp_path):
    (reference := stock("qwen3_moe")).save_pretrained(tmp_path)
    for loaded in pools(2, "cpu").run(ignores_our_steps, tmp_path):
        torch.testing.assert_close(loaded, weights(reference), **EXACTLY)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(
        change({key: t.clone() for key, t in load_file(path).items()}), path, {"format": "pt"}
    )


def save_without(folder, part):
    stock("qwen3_moe").save_pretrained(folder)
    rewrite(folder, lambda stored: {key: t for key, t in stored.items() if part not in key})


def load_with_report(folder, **options):
    runtime = shared_runtime(device="cpu")
    torch.manual_seed(5)
    model, report = overlap.from_pretrained(folder, runtime, output_loading_info=True, **options)
    return weights(model), report


def test_absent_experts_are_drawn_as_transformers_draws_them(pools, tmp_path):
    save_without(tmp_path, "layers.1.mlp.experts.")
    torch.manual_seed(5)
    kind = transformers.Qwen3MoeForCausalLM
    reference, expected = kind.from_pretrained(tmp_path, output_loading_info=True)
    for loaded, report in [
        *pools(2, "cpu").run(load_with_report, tmp_path),
        *pools(2, "cpu").run(load_with_report, tmp_path, fully_shard=True),
        load_with_report(tmp_path),
    ]:
        assert len(loaded["model.layers.1.mlp.experts.down_proj"].unique(dim=0)) == 8
        torch.testing.assert_close(loaded, weights(reference), **EXACTLY)
        assert report == expected and len(report["missing_keys"]) == 2


def all_refuse(folder):
    with pytest.raises(RuntimeError, match="report"):
        overlap.from_pretrained(folder, shared_runtime(device="cpu"))


def test_one_absent_expert_is_an_error_on_every_rank(pools, tmp_path):
    save_without(tmp_path, "layers.1.mlp.experts.1.")
    pools(2, "cpu").run(all_refuse, tmp_path)


def drawn_after_conversion():
    runtime = shared_runtime(device="cpu")
    with torch.device("meta"):
        model = stock("qwen3_moe")
    model = overlap.parallelize(model, runtime).to_empty(device="cpu")
    torch.manual_seed(0)
    model.init_weights()
    return weights(model)["model.layers.0.mlp.experts.gate_up_proj"]


def test_init_weights_draws_distinct_experts_after_conversion(pools):
    drawn = pools(2, "cpu").run(drawn_after_conversion)[0]
    assert len(drawn.unique(dim=0)) == 8 and drawn.std() == pytest.approx(0.2, rel=0.1)


def loaded_on_one_rank(folder):
    runtime = shared_runtime(device="cpu")
    variables = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    with mock.patch.dict(os.environ, variables, LOCAL_RANK=str(runtime.rank)):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        overlap.parallelize(stock("olmoe"), runtime)
        try:
            overlap.parallelize(model, runtime)
        except ConfigError as error:
            assert "only each node's first rank has read them" in str(error)
        else:  # newer releases of transformers read them on every rank
            assert_close(model(TEXT).logits, stock("olmoe")(TEXT).logits)


def test_a_model_that_one_rank_has_read_never_computes_wrongly(pools, tmp_path):
    stock("olmoe").save_pretrained(tmp_path)
    pools(2, "cpu").run(loaded_on_one_rank, tmp_path)


def test_a_norm_after_each_expert_is_refused_by_name():
    model = stock("qwen3_moe")
    model.model.layers[1].mlp.experts.has_post_expert_norm = True
    with pytest.raises(ConfigError, match=r"Qwen3MoeExperts .*has_post_expert_norm"):
        overlap.parallelize(model, shared_runtime(device="cpu"))
