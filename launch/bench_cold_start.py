"""Times a first forward and backward pass of a Qwen3-30B-A3B layer, with no kernel in any cache.

python launch/bench_cold_start.py [--small]
"""

import argparse
import multiprocessing
import os
import tempfile
import time

import torch

import overlap


def first_step(kernels: str, small: bool) -> None:
    """In a process of its own. The time includes making the runtime and the layer."""
    tokens, hidden, intermediate = (8, 32, 16) if small else (8192, 2048, 768)
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(XDG_CACHE_HOME=empty, TRITON_CACHE_DIR=empty)
        start = time.perf_counter()
        with overlap.Runtime(kernels=kernels) as runtime:
            moe = overlap.MoE(hidden, intermediate, 128, 8, runtime, dtype=torch.bfloat16)
            x = torch.randn(tokens, hidden, device=runtime.device, dtype=torch.bfloat16)
            moe(x.requires_grad_()).sum().backward()
            runtime.check()
            print(f"{time.perf_counter() - start:.1f} s on {moe.experts.path}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    for kernels in ("auto", "portable"):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            process.apply(first_step, (kernels, small))
