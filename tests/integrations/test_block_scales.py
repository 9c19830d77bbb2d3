"""Checkpoints in FP8 with block scales, against a dequantiser that goes block by block."""

import json
from itertools import product

import pytest
import torch
import transformers

import overlap
from overlap.errors import CheckpointError, ConfigError
from tests.integrations.families import stock
from tests.integrations.models import weights
from tests.integrations.test_loading import EXACTLY, load, rewrite, stored_bytes
from tests.ranks import shared_runtime

#: Divides none of the models' matrices, nor any rank's part of one.
RAGGED = (5, 12)
DOWN = "model.layers.1.mlp.experts.3.down_proj.weight"


def quantise(matrix, size, scale_dtype):
    """The values, their scales, and what the two stand for."""
    grid = [range(0, length, side) for length, side in zip(matrix.shape[-2:], size, strict=True)]
    values, meant = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), torch.empty_like(matrix)
    scales = torch.empty(*matrix.shape[:-2], *map(len, grid), dtype=scale_dtype)
    for (i, row), (j, column) in product(*map(enumerate, grid)):
        block = (..., slice(row, row + size[0]), slice(column, column + size[1]))
        scales[..., i, j] = matrix[block].abs().amax((-2, -1)) / 224
        scale = scales[..., i, j, None, None].float()
        values[block] = matrix[block] / scale
        meant[block] = values[block].float() * scale
    return values, scales, meant


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def publish(folder, family, size=RAGGED, scale_dtype=torch.float32):
    """Write a bf16 model as DeepSeek and Qwen do, and return the model that the files stand for."""
    for name in ("fp8", "plain"):
        stock(family).save_pretrained(folder / name)
        configure(folder / name, dtype="bfloat16")
    meant = {}

    def quantised(stored):
        for name in [name for name, t in stored.items() if "proj" in name and "bias" not in name]:
            stored[name], scales, meant[name] = quantise(stored[name], size, scale_dtype)
            stored[f"{name}_scale_inv"] = scales
        return stored

    rewrite(folder / "fp8", quantised)
    rewrite(folder / "plain", lambda stored: stored | meant)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": size}
    configure(folder / "fp8", quantization_config=settings | {"fmt": "e4m3"})
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")


@pytest.mark.parametrize(
    ("family", "scale_dtype"),
    [
        ("deepseek_v3", torch.float32),
        ("qwen3_moe", torch.bfloat16),
        ("gpt_oss", torch.float8_e8m0fnu),  # its files have each layer's experts in one tensor
    ],
)
def test_each_rank_dequantises_its_own_part(pools, tmp_path, family, scale_dtype):
    expected = weights(publish(tmp_path, family, scale_dtype=scale_dtype))
    experts, rest = stored_bytes(tmp_path / "fp8")
    for sizes, loaded in pools(2, "cpu").run(load, tmp_path / "fp8"):
        # A row of scales is read again where a block of the read ends inside it.
        assert sum(sizes) - rest == pytest.approx(experts / 2, rel=0.1)
        torch.testing.assert_close(loaded, expected, **EXACTLY)
    sharded = pools(4, "cpu").run(load, tmp_path / "fp8", {"ep_size": 2}, fully_shard=True)
    for sizes, loaded in sharded:
        assert sum(sizes) == pytest.approx((experts + rest) / 4, rel=0.1)
        torch.testing.assert_close(loaded, expected, **EXACTLY)


def test_transformers_dequantises_alike(tmp_path):
    publish(tmp_path, "qwen3_moe", size=(8, 16))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp8", quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    torch.testing.assert_close(load(tmp_path / "fp8")[1], weights(theirs), **EXACTLY)


def test_the_model_is_saved_unquantised_and_the_callers_config_is_kept(tmp_path):
    publish(tmp_path, "qwen3_moe")
    kind, config = transformers.AutoModel, transformers.AutoConfig.from_pretrained(tmp_path / "fp8")
    options = {"model_class": kind, "config": config, "dtype": torch.float32}
    model = overlap.from_pretrained(tmp_path / "fp8", shared_runtime(device="cpu"), **options)
    overlap.save_pretrained(model, tmp_path / "out")
    assert config.quantization_config["quant_method"] == "fp8"
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    expected = kind.from_pretrained(tmp_path / "plain", dtype=torch.float32)
    reopened = kind.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(weights(reopened), weights(expected), **EXACTLY)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"quant_method": "gptq"}, ConfigError, "quantised with gptq"),
        ({"quant_method": "fp8", "weight_block_size": None}, ConfigError, "two positive integers"),
        ({"quant_method": "fp8", "weight_block_size": [0, 4]}, ConfigError, "two positive"),
        ({"quant_method": "fp8"}, CheckpointError, r"blocks of 128 x 128 needs \[1, 1\]"),
        (None, CheckpointError, "config has no quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_the_files(tmp_path, settings, error, words):
    publish(tmp_path, "qwen3_moe", size=(16, 16))
    configure(tmp_path / "fp8", quantization_config=settings)
    with pytest.raises(error, match=words):
        load(tmp_path / "fp8")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({f"{DOWN}_scale_inv": None}, f"the files have no {DOWN}_scale_inv"),
        ({DOWN: torch.zeros(32, 16, dtype=torch.int8)}, "where an FP8 matrix"),
        ({f"{DOWN}_scale_inv": torch.ones(2, 1, dtype=torch.uint8)}, "floating-point scales"),
        ({f"{DOWN}_scale_inv": torch.ones(1, 2)}, r"is \[1, 2\], but \[32, 16\]"),
    ],
)
def test_a_weight_whose_scales_are_wrong_is_named(tmp_path, change, words):
    publish(tmp_path, "qwen3_moe", size=(16, 16))
    rewrite(
        tmp_path / "fp8", lambda old: {k: t for k, t in (old | change).items() if t is not None}
    )
    with pytest.raises(CheckpointError, match=words):
        load(tmp_path / "fp8")
