"""Fine-tunes a transformers MoE model on a text file, and saves what stock transformers opens.

    torchrun --nproc-per-node gpu launch/finetune_hf.py MODEL TEXT OUT

MODEL is a folder or a name, such as ibm-granite/granite-3.1-1b-a400m-instruct.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import overlap


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--microbatches", type=int, default=4, help="of one sequence, on each rank")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--lr", type=float, default=1e-5)
    return parser.parse_args()


def main(args: argparse.Namespace, runtime: overlap.Runtime) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(errors="replace"))["input_ids"])
    if len(tokens) < args.seq_len:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, fewer than --seq-len")
    windows = tokens.unfold(0, args.seq_len, 1)

    model = overlap.from_pretrained(args.model, runtime, dtype=torch.float32).train()
    model = overlap.replicate(model, runtime)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    random = torch.Generator().manual_seed(runtime.rank)

    def loss_fn(text: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=text.is_cuda):
            return model(text, labels=text, use_cache=False).loss / args.microbatches

    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.microbatches,), generator=random)]
        losses = overlap.forward_backward(model, loss_fn, batch.to(runtime.device).split(1))
        overlap.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if runtime.rank == 0:
            print(f"step {step}: rank 0's loss {sum(losses):.4f}", flush=True)

    overlap.save_pretrained(model, args.out)
    if runtime.rank == 0:
        tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    arguments = parse()
    with overlap.Runtime() as runtime:
        main(arguments, runtime)
