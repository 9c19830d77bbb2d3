"""Times the MoE blocks of families whose experts are not plain SwiGLU, stock and converted.

python launch/bench_families.py [--tokens 16384] [--small] [--out DIR]

Each block has its model's widths, its router and any shared expert, in bf16, with random weights.
Stock is transformers' `grouped_mm`. It needs one GPU; --small makes the blocks tiny, for a CPU.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4SparseMoeBlock
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts, Gemma4TextRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE

import overlap
from overlap.cli.bench_report import publish
from overlap.config import BenchConfig
from overlap.experiments import reference
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import interleave
from overlap.integrations.hf.convert import weights_of

CHECKED_TOKENS = 512
ERRORS = ("output error", "gradient error")


class Gemma4Block(nn.Module):
    """That model keeps these two in its decoder layer."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.router, self.experts = Gemma4TextRouter(config), Gemma4TextExperts(config)

    def forward(self, x: Tensor) -> Tensor:
        _, weights, ids = self.router(x[0])
        return self.experts(x[0], ids, weights)


#: The block, its config's class, its widths, and its other settings.
FAMILIES: dict[str, tuple[Callable[[Any], nn.Module], Any, dict[str, int], dict[str, int]]] = {
    "gpt-oss-20b": (
        GptOssMLP,
        transformers.GptOssConfig,
        {"hidden_size": 2880, "intermediate_size": 2880},
        {"num_local_experts": 32, "num_experts_per_tok": 4},
    ),
    "Gemma-4-26B-A4B": (
        Gemma4Block,
        transformers.Gemma4TextConfig,
        {"hidden_size": 2816, "moe_intermediate_size": 704},
        {"num_experts": 128, "top_k_experts": 8},
    ),
    "Nemotron-3-Nano": (
        NemotronHMoE,
        transformers.NemotronHConfig,
        {
            "hidden_size": 2688,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
        },
        {"n_routed_experts": 128, "num_experts_per_tok": 6},
    ),
    "DeepSeek-V4-Flash": (
        partial(DeepseekV4SparseMoeBlock, layer_idx=3),
        transformers.DeepseekV4Config,
        {"hidden_size": 4096, "moe_intermediate_size": 2048},
        {"n_routed_experts": 256, "num_experts_per_tok": 6},
    ),
}


def step(block: nn.Module, x: Tensor) -> None:
    y = block(x)
    y = y[0] if isinstance(y, tuple) else y
    torch.autograd.grad(y, [x, *block.parameters()], x.detach().view_as(y))


def errors(blocks: dict[str, Any], x: Tensor) -> dict[str, dict[str, float]]:
    """Of the experts' output and input gradient against float64, for the same picks."""
    weights = weights_of(blocks["ours"].experts).map(Tensor.detach)
    picked, ids = torch.rand(len(x), len(weights.down), device=x.device).topk(4)
    picked = picked.to(x.dtype)

    def results(experts: Callable[..., Tensor], leaf: Tensor) -> list[Tensor]:
        y = experts(leaf.requires_grad_(), ids, picked)
        return [y.detach(), *torch.autograd.grad(y, leaf, leaf.detach())]

    exact = results(partial(reference.experts, weights=weights), x.double())
    return {
        name: {
            kind: float((got - want).norm() / want.norm())
            for kind, got, want in zip(
                ERRORS, results(block.experts, x.clone()), exact, strict=True
            )
        }
        for name, block in blocks.items()
    }


def measure(name: str, args: argparse.Namespace, runtime: overlap.Runtime) -> Table:
    make, kind, widths, others = FAMILIES[name]
    config = kind(**(dict.fromkeys(widths, 64) if args.small else widths), **others)
    config._experts_implementation = "grouped_mm"
    with runtime.device:
        stock = make(config)
        x = torch.randn(1, args.tokens, config.hidden_size, requires_grad=True)
    for parameter in stock.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
    ours = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    blocks = {"stock": stock, "ours": overlap.parallelize(ours, runtime)}
    wrong = errors(blocks, x.detach()[0, :CHECKED_TOKENS])
    steps = {label: partial(step, block, x) for label, block in blocks.items()}
    times = interleave(steps, BenchConfig(rounds=args.rounds, seconds=0.1), runtime)
    rows = [Row(label, ms, wrong[label]) for label, ms in times.items()]
    summary = {"speed-up": times["stock"].median / times["ours"].median}
    return Table("family", name, rows, summary, [overlap.describe(ours)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with overlap.Runtime() as runtime:
        publish((measure(name, args, runtime) for name in FAMILIES), runtime.device, args.out)


if __name__ == "__main__":
    main()
