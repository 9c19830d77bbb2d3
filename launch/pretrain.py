"""Pretrains a byte-level MoE transformer on a file, under FSDP2 with mixed precision.

    torchrun --nproc-per-node gpu launch/pretrain.py TEXT OUT

Run it again to resume. On SIGTERM it saves and exits after the current step. With `--cp 2`, each
two ranks split their sequences between them (context parallelism). The experts span all ranks.
"""

import argparse
import math
import signal
import threading
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.attention.bias import causal_lower_right

import overlap


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    sizes = {"hidden": 1024, "layers": 8, "experts": 32, "seq-len": 1024, "batch": 4}
    counts = {"microbatches": 4, "steps": 1000, "warm-up": 50, "every": 100, "held-out": 100}
    for name, default in (sizes | counts).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cp", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-3)
    return parser.parse_args()


def attend(qkv: Tensor, context: DeviceMesh | None) -> Tensor:
    """Causal attention. The ranks of `context` have the parts of a sequence in order."""
    if not qkv.numel():  # before torch 2.12, cuDNN's attention gives no result for an empty batch
        return qkv[2]
    if context is None:
        return F.scaled_dot_product_attention(*qkv, is_causal=True)
    length = qkv.shape[3]
    end = length * (context.get_local_rank() + 1)
    whole = DTensor.from_local(qkv[1:], context, [Shard(3)]).full_tensor(
        grad_placements=[Partial()]
    )
    return F.scaled_dot_product_attention(
        qkv[0], *whole[..., :end, :], causal_lower_right(length, end)
    )


class Block(nn.Module):
    def __init__(
        self, hidden: int, experts: int, runtime: overlap.Runtime, context: DeviceMesh | None
    ) -> None:
        super().__init__()
        self.context = context
        self.norms = nn.ModuleList(nn.RMSNorm(hidden) for _ in range(2))
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.moe = overlap.MoE(
            hidden, hidden // 2, experts, 4, runtime, scores="sigmoid", bias_step=1e-3
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norms[0](x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(qkv, self.context).transpose(1, 2).flatten(2))
        return x + self.moe(self.norms[1](x))


class Model(nn.Module):
    def __init__(
        self, args: argparse.Namespace, runtime: overlap.Runtime, context: DeviceMesh | None
    ) -> None:
        super().__init__()
        self.bytes, self.places = (nn.Embedding(n, args.hidden) for n in (256, args.seq_len))
        part, length = runtime.rank % args.cp, args.seq_len // args.cp
        self.mine = slice(part * length, (part + 1) * length)
        blocks = (Block(args.hidden, args.experts, runtime, context) for _ in range(args.layers))
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.RMSNorm(args.hidden), nn.Linear(args.hidden, 256))

    def forward(self, text: Tensor) -> Tensor:
        """Each sequence's mean loss, over this rank's part of it."""
        given, wanted = text[:, :-1][:, self.mine], text[:, 1:][:, self.mine]
        logits = self.head(self.blocks(self.bytes(given) + self.places.weight[self.mine]))
        return F.cross_entropy(logits.float().mT, wanted, reduction="none").mean(1)


def build(args: argparse.Namespace, runtime: overlap.Runtime) -> nn.Module:
    """No rank ever holds the whole model."""
    if args.cp < 1 or runtime.world_size % args.cp or args.seq_len % args.cp:
        raise SystemExit(f"--cp must divide --seq-len and the {runtime.world_size} rank(s)")
    context = None
    if args.cp > 1:
        shape = (runtime.world_size // args.cp, args.cp)
        context = init_device_mesh(runtime.device.type, shape, mesh_dim_names=("dp", "cp"))["cp"]
    with torch.device("meta"):
        model = Model(args, runtime, context)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    overlap.fully_shard(model, runtime, mp_policy=policy).to_empty(device=runtime.device)
    # On a GPU, DTensor gives each shard its own part of one stream. On a CPU it does not.
    torch.manual_seed(0 if runtime.device.type == "cuda" else runtime.rank)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def summed(values: list[float], runtime: overlap.Runtime) -> list[float]:
    total = torch.tensor(values, device=runtime.device)
    dist.all_reduce(total)
    return total.tolist()


@torch.no_grad()
def evaluate(
    model: nn.Module, held_out: Tensor, args: argparse.Namespace, runtime: overlap.Runtime
) -> float:
    """A rank that has run out of batches goes on with empty ones, to serve its experts."""
    readers = runtime.world_size // args.cp
    mine, total = held_out[runtime.rank // args.cp :: readers].to(runtime.device), 0.0
    for start in range(0, math.ceil(len(held_out) / readers), args.batch):
        total += model(mine[start : start + args.batch]).sum().item()
    return summed([total], runtime)[0] / len(held_out) / args.cp


def main(args: argparse.Namespace, runtime: overlap.Runtime) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    data, length = np.memmap(args.text, np.uint8, "r"), args.seq_len + 1
    if len(data) <= (args.held_out + 1) * length:
        raise SystemExit(f"{args.text} is too short for --held-out and --seq-len")
    held_out = torch.tensor(data[: args.held_out * length]).long().view(-1, length)

    model, step = build(args, runtime), 0
    optimizer = torch.optim.AdamW(overlap.param_groups(model))
    if overlap.has_checkpoint(args.out):
        step = overlap.load_checkpoint(args.out, model, optimizer)["step"]

    while step < args.steps:
        decay = 0.55 + 0.45 * math.cos(math.pi * step / args.steps)
        step += 1
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(step / max(args.warm_up, 1), decay)
        starts = np.random.default_rng([step, runtime.rank // args.cp]).integers(
            held_out.numel(), len(data) - length, (args.microbatches, args.batch, 1)
        )
        batches = torch.tensor(data[starts + np.arange(length)]).to(runtime.device).long()
        losses = overlap.forward_backward(
            model, lambda text: model(text).mean() / args.microbatches, batches
        )
        overlap.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        # The signal reaches the ranks at different times, so they agree on when to stop.
        loss, stopping = summed([float(sum(losses)), stop.is_set()], runtime)
        line = f"step {step}: loss {loss / runtime.world_size:.4f}"
        due = step % args.every == 0 or step == args.steps
        if due or stopping:
            overlap.save_checkpoint(args.out, model, optimizer, {"step": step})
        if due and not stopping:
            line += f", held out {evaluate(model, held_out, args, runtime):.4f}"
        if runtime.rank == 0:
            print(line, flush=True)
        if stopping:
            return


if __name__ == "__main__":
    arguments = parse()
    with overlap.Runtime() as runtime:
        main(arguments, runtime)
