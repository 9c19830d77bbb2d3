"""Times a Megatron-Core `MoELayer` on one GPU, with its own experts and with `adapt_megatron`.

It also compares `runtime.experts` with `overlap.MoE`'s experts. The shape is Qwen3-30B-A3B's. All
figures are wall times of a forward and a backward pass, with the variants interleaved.

    python launch/bench_megatron.py
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

import overlap
from overlap.distributed import world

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


def own_steps(tokens: int) -> dict[str, Step]:
    runtime = overlap.Runtime()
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


def milliseconds(step: Step, repeats: int = 3) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def compare(steps: dict[str, Step], rounds: int) -> None:
    """Each variant's time, and its ratio to the first one's. Every other round runs backwards."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(-1, rounds):
        for name in reversed(steps) if number % 2 else steps:
            taken = milliseconds(steps[name])
            times[name] += [taken] * (number >= 0)
    first = next(iter(times.values()))
    for name, taken in times.items():
        low, middle, high = statistics.quantiles(taken)
        ratio = statistics.median(a / b for a, b in zip(taken, first, strict=True))
        print(f"{name:16} {middle:7.2f} ms (quartiles {low:.2f} to {high:.2f})  {ratio:6.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    world.start_alone(world.choose_device("cuda"))
    parallel_state.initialize_model_parallel()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    compare(megatron_steps(arguments.tokens), arguments.rounds)
    compare(own_steps(arguments.tokens), 4 * arguments.rounds)


if __name__ == "__main__":
    main()
