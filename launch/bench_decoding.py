"""Times the experts on few tokens, as in decoding, and `generate` against the stock model.

python launch/bench_decoding.py

The sizes are Qwen3-30B-A3B's, in bf16, with random weights. It needs one GPU.
"""

import copy
from functools import partial

import torch
import transformers
from torch import Tensor

import overlap
from overlap.config import BenchConfig
from overlap.experiments import reference
from overlap.experiments.bench.timing import captured, interleave

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 2048, 768, 128, 8
#: A graph holds this many calls with different picks, so that no call finds its weights in L2.
CALLS = 8
NEW_TOKENS = 16
BRIEF = BenchConfig(rounds=15, seconds=0.02)


@torch.no_grad()
def in_a_graph(runtime: overlap.Runtime, counts: tuple[int, ...] = (1, 16, 128)) -> None:
    """The rate at which the picked experts are read, over that at which a copy reads and writes."""
    moe = overlap.MoE(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, runtime, dtype=torch.bfloat16)
    weights = moe.experts.weights()
    expert_bytes, copied = weights.gate_up[0].nbytes + weights.down[0].nbytes, weights.gate_up

    def calls(x: Tensor, picked: Tensor, ids: Tensor) -> list[Tensor]:
        return [moe.experts(x, *picks) for picks in zip(ids, picked, strict=True)]

    for tokens in counts:
        x = torch.randn(tokens, HIDDEN, device=runtime.device, dtype=torch.bfloat16)
        picked, ids = torch.rand(CALLS, tokens, EXPERTS, device=x.device).topk(TOP_K)
        want = reference.experts(x.float(), ids[0], picked[0], weights)
        assert reference.worst_row(calls(x, picked, ids)[0], want) < 0.02
        variants = {
            "experts": captured(partial(calls, x, picked, ids), runtime),
            "copy": partial(torch.empty_like(copied).copy_, copied),
        }
        times = interleave(variants, BRIEF, runtime)
        read = expert_bytes * sum(len(one.unique()) for one in ids)
        ours, most = read / times["experts"].median, 2 * copied.nbytes / times["copy"].median
        print(
            f"{tokens:4} tokens: {1e3 * times['experts'].median / CALLS:6.1f} us, "
            f"{ours / most:.2f} of {most / 1e6:.0f} GB/s",
            flush=True,
        )


def generating(runtime: overlap.Runtime) -> None:
    """Eager, on 4 layers and a vocabulary of 1024."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=1024, num_hidden_layers=4, hidden_size=HIDDEN, head_dim=128,
        moe_intermediate_size=INTERMEDIATE, num_experts=EXPERTS, num_experts_per_tok=TOP_K,
    )  # fmt: skip
    with runtime.device:
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    models = {"stock": stock, "ours": overlap.parallelize(copy.deepcopy(stock), runtime)}
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    for batch in (1, 8):
        prompt = torch.randint(1, 1024, (batch, 8), device=runtime.device)
        variants = {name: partial(one.generate, prompt, **options) for name, one in models.items()}
        times = interleave(variants, BRIEF.model_copy(update={"seconds": 0}), runtime)
        each = ", ".join(f"{name} {ms.median / NEW_TOKENS:.2f}" for name, ms in times.items())
        ratio = times["ours"].median / times["stock"].median
        print(f"generate, batch {batch}: ms a token: {each}; ours / stock {ratio:.2f}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    with overlap.Runtime(capacity_factor=1) as runtime:
        in_a_graph(runtime)
    with overlap.Runtime() as runtime:
        generating(runtime)


if __name__ == "__main__":
    main()
