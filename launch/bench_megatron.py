"""Times a Megatron-Core `MoELayer` on one GPU, with its own experts and with `adapt_megatron`.

It also compares `runtime.experts` with `overlap.MoE`'s experts. The shape is Qwen3-30B-A3B's. All
figures are wall times of a forward and a backward pass, with the variants interleaved.

    python launch/bench_megatron.py [--out DIR]
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

import overlap
from overlap.cli.bench_report import publish
from overlap.config import BenchConfig
from overlap.distributed import world
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import interleave

HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
Step = Callable[[], None]


class GroupedMm(nn.Module):
    """Not Megatron's: PyTorch's grouped GEMM behind Megatron's dispatcher, for comparison."""

    def __init__(self, adapted: Any) -> None:
        super().__init__()
        self.gate_up, self.down = adapted.linear_fc1.weight, adapted.linear_fc2.weight

    @staticmethod
    @torch.compile
    def activation(both: Tensor, weights: Tensor) -> Tensor:
        gate, up = both.chunk(2, 1)
        return (F.silu(gate) * up * weights[:, None]).to(both.dtype)

    def forward(self, x: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        ends = counts.to(x.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        hidden = self.activation(F.grouped_mm(x, self.gate_up.mT, offs=ends), weights)
        return F.grouped_mm(hidden, self.down.mT, offs=ends), None


def megatron_layer(transformer_engine: bool = False) -> Any:
    config = TransformerConfig(
        num_layers=1, hidden_size=HIDDEN, num_attention_heads=16, num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=WIDTH, moe_router_topk=TOP_K, moe_router_dtype="fp32",
        moe_token_dispatcher_type="alltoall", moe_grouped_gemm=transformer_engine,
        moe_permute_fusion=transformer_engine, gated_linear_unit=True, activation_func=F.silu,
        add_bias_linear=False, bf16=True, params_dtype=torch.bfloat16,
    )  # fmt: skip
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    layer = get_moe_module_spec(transformer_engine, EXPERTS, transformer_engine)(config=config)
    layer.set_layer_number(1)
    return layer.cuda()


def step_of(module: nn.Module, x: Tensor, forward: Callable[[], Tensor] | None = None) -> Step:
    leaves, grad = [x, *module.parameters()], torch.randn_like(x)

    def step() -> None:
        (forward() if forward else module(x)[0]).backward(grad)
        for leaf in leaves:
            leaf.grad = None

    return step


def megatron_steps(tokens: int) -> dict[str, Step]:
    x = torch.randn(tokens, 1, HIDDEN, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    ours, stock, grouped = megatron_layer(), megatron_layer(), megatron_layer()
    overlap.adapt_megatron(ours)
    grouped.experts = GroupedMm(ours.experts)
    want = stock(x)[0].float()
    for name, layer in (("adapt_megatron", ours), ("grouped_mm", grouped)):
        error = (layer(x)[0].float() - want).norm() / want.norm()
        print(f"{name} differs from SequentialMLP by {error:.1e}")
    layers = {"adapt_megatron": ours, "SequentialMLP": stock, "grouped_mm": grouped}
    if importlib.util.find_spec("transformer_engine"):
        layers["TEGroupedMLP"] = megatron_layer(transformer_engine=True)
    return {name: step_of(layer, x) for name, layer in layers.items()}


def own_steps(tokens: int, runtime: overlap.Runtime) -> dict[str, Step]:
    moe = overlap.MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, runtime, dtype=torch.bfloat16)
    x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.no_grad():
        picks = moe.router(x)
        moe.experts(x, *picks)
    print(f"the experts' path is {moe.experts.path}")
    weights = moe.experts.gate_up_proj, moe.experts.down_proj
    return {
        "moe.experts": step_of(moe, x, lambda: moe.experts(x, *picks)),
        "runtime.experts": step_of(moe, x, lambda: runtime.experts(x, *picks, *weights)),
    }


def compare(title: str, steps: dict[str, Step], rounds: int, runtime: overlap.Runtime) -> Table:
    """Each variant's time, and its ratio to the first one's."""
    times = interleave(steps, BenchConfig(rounds=rounds, seconds=0.02), runtime)
    first = next(iter(times.values())).median
    rows = [Row(name, ms, {"over the first": ms.median / first}) for name, ms in times.items()]
    return Table(title.lower(), title, rows)


def tables(tokens: int, rounds: int, runtime: overlap.Runtime) -> Iterator[Table]:
    yield compare("Megatron", megatron_steps(tokens), rounds, runtime)
    yield compare("Ours", own_steps(tokens, runtime), 4 * rounds, runtime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    args = parser.parse_args()
    world.start_alone(world.choose_device("cuda"))
    parallel_state.initialize_model_parallel()
    with overlap.Runtime() as runtime:
        publish(tables(args.tokens, args.rounds, runtime), runtime.device, args.out)


if __name__ == "__main__":
    main()
