"""Times a first forward and backward pass of a Qwen3-30B-A3B layer, with no kernel in any cache.

python launch/bench_cold_start.py [--small] [--out DIR]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import torch

import overlap
from overlap.cli.bench_report import publish
from overlap.distributed import world
from overlap.experiments.bench.table import Row, Table, Timing


def first_step(kernels: str, small: bool) -> tuple[float, str]:
    """Its ms, with the making of the runtime and the layer, and the kernels that ran."""
    tokens, hidden, intermediate = (8, 32, 16) if small else (8192, 2048, 768)
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(XDG_CACHE_HOME=empty, TRITON_CACHE_DIR=empty)
        start = time.perf_counter()
        with overlap.Runtime(kernels=kernels) as runtime:
            moe = overlap.MoE(hidden, intermediate, 128, 8, runtime, dtype=torch.bfloat16)
            x = torch.randn(tokens, hidden, device=runtime.device, dtype=torch.bfloat16)
            moe(x.requires_grad_()).sum().backward()
            runtime.check()
            return 1e3 * (time.perf_counter() - start), str(moe.experts.path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder for bench.json")
    args, table = parser.parse_args(), Table("cold start", "A first step", [])
    for kernels in ("auto", "portable"):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            ms, path = process.apply(first_step, (kernels, args.small))
        table.rows.append(Row(kernels, Timing.of([ms])))
        table.notes.append(f"{kernels} ran on {path}.")
    publish([table], world.choose_device("auto"), args.out)


if __name__ == "__main__":
    main()
