"""A training step of a transformers model on one GPU, before and after `parallelize`."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from overlap.config import Config
from overlap.errors import ConfigError, OverlapError
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import interleave, peak_bytes
from overlap.integrations.hf import parallelize, require_transformers
from overlap.runtime import Runtime

_VOCABULARY = 1024
_HEAD_SIZE = 128
_QUERIES_PER_KEY = 8


def _qwen3(config: Config, device: torch.device) -> Any:
    """Qwen3-MoE of the config's sizes, with random weights and stock `grouped_mm` experts."""
    transformers, model = require_transformers(), config.model
    heads = model.heads or max(1, model.hidden_size // 64)
    sizes = transformers.Qwen3MoeConfig(
        vocab_size=_VOCABULARY,
        hidden_size=model.hidden_size,
        moe_intermediate_size=model.intermediate_size,
        num_experts=model.num_experts,
        num_experts_per_tok=model.top_k,
        num_hidden_layers=model.layers,
        num_attention_heads=heads,
        num_key_value_heads=1 if heads % _QUERIES_PER_KEY else heads // _QUERIES_PER_KEY,
        head_dim=_HEAD_SIZE,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(config.train.seed)
    with device:
        return transformers.AutoModelForCausalLM.from_config(
            sizes,
            dtype=model.torch_dtype(device),
            attn_implementation="sdpa",
            experts_implementation="grouped_mm",
        )


def _step(model: Any, text: Tensor) -> tuple[Tensor, ...]:
    """The loss and the gradients."""
    loss = model(text, labels=text).loss
    return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))


def _peak_bytes(model: Any, text: Tensor) -> int:
    """The model's weights, and the most that its step adds to them."""
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return weights + peak_bytes(partial(_step, model, text), text.device)


def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Forward and backward, with no optimizer, on `train.global_batch` x `train.seq_len` tokens."""
    if runtime.transport.ranks > 1:
        raise ConfigError("bench.tables: the transformers table is for one rank, with no mirror")
    stock = _qwen3(config, runtime.device)
    ours = parallelize(copy.deepcopy(stock), runtime, expert_dtype=config.model.expert_dtype)
    models = {"stock": stock, "parallelized": ours}
    shape = (config.train.global_batch, config.train.seq_len)
    text = torch.randint(_VOCABULARY, shape, device=runtime.device)

    # Rounding flips a few near-tied picks from layer to layer, so rows cannot be compared.
    names = ["the loss", *(name for name, _ in stock.named_parameters())]
    for name, want, got in zip(names, *(_step(m, text) for m in models.values()), strict=True):
        if not torch.isclose(got.float().norm(), want.float().norm(), rtol=0.1):
            raise OverlapError(f"the parallelized model is wrong: the size of {name} differs")

    variants = {name: partial(_step, model, text) for name, model in models.items()}
    times = interleave(variants, config.bench, runtime)
    rows = [Row(name, ms, {"tokens/s": ms.per_second(text.numel())}) for name, ms in times.items()]
    for row in rows if runtime.device.type == "cuda" else ():
        row.figures["peak MiB"] = _peak_bytes(models[row.name], text) / 2**20
    summary = {"speed-up": times["stock"].median / times["parallelized"].median}
    notes = [f"Stock experts: {stock.get_experts_implementation()['']}."]
    yield Table("transformers", "Qwen3-MoE, forward and backward", rows, summary, notes)
