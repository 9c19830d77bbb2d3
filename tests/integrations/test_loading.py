"""What `from_pretrained` reads, and what it makes of files that lack experts."""

from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import overlap
from overlap.errors import ConfigError
from tests.integrations.families import stock
from tests.integrations.models import weights
from tests.ranks import shared_runtime


class Counted:
    """A safetensors file, or a tensor in one, that counts the numbers read from it."""

    def __init__(self, inner, counts, key=None):
        self.inner, self.counts, self.key = inner, counts, key

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def get_slice(self, key):
        return Counted(self.inner.get_slice(key), self.counts, key)

    def get_tensor(self, key):
        return self.get_slice(key)[...]

    def __getitem__(self, index):
        self.counts[self.key] += (part := self.inner[index]).numel()
        return part


def of_experts(sizes):
    return sum(size for key, size in sizes.items() if "expert" in key or "put_linear" in key)


def numbers_read(folder):
    counts = Counter()

    def counted(*args, **kwargs):
        return Counted(safe_open(*args, **kwargs), counts)

    with mock.patch("transformers.modeling_utils.safe_open", counted):
        model = overlap.from_pretrained(folder, shared_runtime(device="cpu"))
    return of_experts(counts), weights(model)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss"])
def test_each_rank_reads_only_its_own_experts(pools, tmp_path, family):
    (reference := stock(family)).save_pretrained(tmp_path)
    stored = {key: t.numel() for key, t in load_file(tmp_path / "model.safetensors").items()}
    for count, loaded in pools(2, "cpu").run(numbers_read, tmp_path):
        assert count == of_experts(stored) / 2 > 0
        torch.testing.assert_close(loaded, weights(reference), rtol=0, atol=0)


def ignores_dtensors(folder):
    """As a release of transformers would that no longer reads parameters in parts."""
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
    for loaded in pools(2, "cpu").run(ignores_dtensors, tmp_path):
        torch.testing.assert_close(loaded, weights(reference), rtol=0, atol=0)


def save_without(folder, part):
    stock("qwen3_moe").save_pretrained(folder)
    path = folder / "model.safetensors"
    kept = {key: t.clone() for key, t in load_file(path).items() if part not in key}
    save_file(kept, path, {"format": "pt"})


def load_with_report(folder):
    runtime = shared_runtime(device="cpu")
    torch.manual_seed(5)
    model, report = overlap.from_pretrained(folder, runtime, output_loading_info=True)
    return weights(model), report


def test_absent_experts_are_drawn_as_transformers_draws_them(pools, tmp_path):
    save_without(tmp_path, "layers.1.mlp.experts.")
    torch.manual_seed(5)
    kind = transformers.Qwen3MoeForCausalLM
    reference, expected = kind.from_pretrained(tmp_path, output_loading_info=True)
    for loaded, report in [
        *pools(2, "cpu").run(load_with_report, tmp_path),
        load_with_report(tmp_path),
    ]:
        assert len(loaded["model.layers.1.mlp.experts.down_proj"].unique(dim=0)) == 8
        torch.testing.assert_close(loaded, weights(reference), rtol=0, atol=0)
        assert report == expected and len(report["missing_keys"]) == 2


def all_refuse(folder):
    with pytest.warns(UserWarning, match="reads all"), pytest.raises(RuntimeError, match="report"):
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


def test_a_norm_after_each_expert_is_refused_by_name():
    model = stock("qwen3_moe")
    model.model.layers[1].mlp.experts.has_post_expert_norm = True
    with pytest.raises(ConfigError, match=r"Qwen3MoeExperts .*has_post_expert_norm"):
        overlap.parallelize(model, shared_runtime(device="cpu"))
