"""Times the experts on few tokens, as in decoding, and `generate` against the stock model.

python launch/bench_decoding.py [--out DIR]

The sizes are Qwen3-30B-A3B's, in bf16, with random weights. It needs one GPU.
"""

import argparse
import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor

import overlap
from overlap.cli.bench_report import publish
from overlap.config import BenchConfig
from overlap.experiments import reference
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import captured, interleave

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 2048, 768, 128, 8
#: A graph holds this many calls with different picks, so that no call finds its weights in L2.
CALLS = 8
NEW_TOKENS = 16
BRIEF = BenchConfig(rounds=15, seconds=0.02)


@torch.no_grad()
def in_a_graph(runtime: overlap.Runtime, counts: tuple[int, ...] = (1, 16, 128)) -> Iterator[Table]:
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
        ours, most = (
            times["experts"].per_second(read / 1e9),
            times["copy"].per_second(2 * copied.nbytes / 1e9),
        )
        rows = [
            Row("experts", times["experts"].scaled(1 / CALLS), {"GB/s": ours}),
            Row("copy", times["copy"], {"GB/s": most}),
        ]
        yield Table("graph", f"{tokens} token(s)", rows, {"experts / copy": ours / most})


def generating(runtime: overlap.Runtime) -> Iterator[Table]:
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
        rows = [Row(name, ms.scaled(1 / NEW_TOKENS)) for name, ms in times.items()]
        summary = {"ours / stock": times["ours"].median / times["stock"].median}
        yield Table("generate", f"A token at batch {batch}", rows, summary)


def tables() -> Iterator[Table]:
    torch.manual_seed(0)
    with overlap.Runtime(capacity_factor=1) as runtime:
        yield from in_a_graph(runtime)
    with overlap.Runtime() as runtime:
        yield from generating(runtime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    publish(tables(), torch.device("cuda"), parser.parse_args().out)


if __name__ == "__main__":
    main()
