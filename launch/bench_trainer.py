"""Times an adapted `Trainer` against a loop of one's own, and LoRA on the experts against PEFT's.

python launch/bench_trainer.py [--steps 8] [--small] [--out DIR]

The model is Qwen3-30B-A3B cut to 4 layers and a vocabulary of 1024, in bf16, with random weights.
A step is 6 micro-batches of 4 x 2048 tokens, clipping and fused AdamW. It needs one GPU; --small
makes the model tiny, to try the script on a CPU.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import overlap
from overlap.cli.bench_report import publish
from overlap.experiments.bench.table import Row, Table, Timing

MICROBATCHES, WARM_UP = 6, 2
QWEN3 = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "head_dim": 128}
SMALL = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 16, "head_dim": 8}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def make_model(small: bool) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=1024, num_hidden_layers=4, num_experts_per_tok=8, use_cache=False,
        **(SMALL if small else QWEN3),
    )  # fmt: skip
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def with_lora(model: Any) -> Any:
    targets = ["gate_up_proj", "down_proj"]
    config = peft.LoraConfig(r=16, target_modules=[], target_parameters=targets)
    return peft.get_peft_model(model, config)


def in_a_loop(model: Any, text: torch.Tensor, steps: int) -> list[float]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, ends = torch.optim.AdamW(trained, lr=1e-5, fused=True), []

    def loss_fn(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return model(input_ids=batch, labels=batch).loss / MICROBATCHES

    for _ in range(steps):
        overlap.forward_backward(model, loss_fn, text.to(DEVICE).chunk(MICROBATCHES))
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(now())
    return ends


def in_a_trainer(model: Any, text: torch.Tensor, steps: int) -> list[float]:
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now())

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=len(text) // MICROBATCHES,
            gradient_accumulation_steps=MICROBATCHES, learning_rate=1e-5, bf16=True,
            optim="adamw_torch_fused", use_cpu=DEVICE.type == "cpu", save_strategy="no",
            disable_tqdm=True,
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": row} for row in text] * steps
        trainer = overlap.adapt_trainer(transformers.Trainer)(model, args, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Clock)
        trainer.train()
    return ends


def tables(steps: int, small: bool) -> Iterator[Table]:
    """The variants run one after another, so that each has a peak of its own."""
    text = torch.randint(1024, (4 * MICROBATCHES, 4 if small else 2048))
    on_gpu = DEVICE.type == "cuda"

    def measure(name: str, run: Callable[..., list[float]], model: Any) -> Row:
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        ends = run(model, text, WARM_UP + steps)[WARM_UP - 1 :]
        memory = {"peak GiB": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {}
        return Row(name, Timing.of([1e3 * (end - start) for start, end in pairwise(ends)]), memory)

    def converted(runtime: overlap.Runtime) -> Any:
        return overlap.parallelize(make_model(small), runtime)

    with overlap.Runtime(mirror=8, transport="peer", link_gb_s=50) as runtime:
        loop = measure("loop", in_a_loop, converted(runtime))
        trainer = measure("Trainer", in_a_trainer, converted(runtime))
    summary = {"Trainer / loop": trainer.ms.median / loop.ms.median}
    yield Table("trainer", "One of 8 ranks, mirrored at 50 GB/s", [loop, trainer], summary)

    with overlap.Runtime() as runtime:
        full = measure("full", in_a_loop, converted(runtime))
        lora = measure("LoRA", in_a_loop, with_lora(converted(runtime)))
    stock = measure("stock PEFT", in_a_loop, with_lora(make_model(small)))
    summary = {
        "stock PEFT / LoRA": stock.ms.median / lora.ms.median,
        "LoRA / full": lora.ms.median / full.ms.median,
    }
    yield Table("lora", "Fine-tuning on one rank", [full, lora, stock], summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    args = parser.parse_args()
    publish(tables(args.steps, args.small), DEVICE, args.out)


if __name__ == "__main__":
    main()
