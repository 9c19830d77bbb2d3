"""Holds the loss of `overlap train` with FP8 experts against bf16's, and against another seed's.

python launch/bench_fp8_loss.py FOLDER [--steps 1000] [KEY=VALUE ...]

A loss is the mean of a tenth of the steps. The largest gap is that between any such means.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from overlap.cli.bench_report import publish
from overlap.distributed import world
from overlap.experiments.bench.table import Table

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_intermixed_args()

means, window = {}, -(-args.steps // 10)
for dtype, seed in itertools.product(("bf16", "fp8"), (0, 1)):
    out = args.folder / f"{dtype}-{seed}"
    settings = [f"train.steps={args.steps}", f"model.expert_dtype={dtype}", f"train.seed={seed}"]
    command = [sys.executable, "-m", "overlap", "train", *args.settings, *settings, "--out", out]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    losses = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    means[dtype, seed] = np.convolve(np.array(losses, float), np.ones(window) / window, "valid")

tables = []
for name, one, other in (
    ("bf16 and FP8, seed 0", means["bf16", 0], means["fp8", 0]),
    ("bf16 and FP8, seed 1", means["bf16", 1], means["fp8", 1]),
    ("bf16, seeds 0 and 1", means["bf16", 0], means["bf16", 1]),
):
    gaps = abs(other / one - 1)
    summary = {"first": one[-1], "second": other[-1], "gap": gaps[-1], "largest gap": gaps.max()}
    tables.append(Table("loss", name, [], summary))
publish(tables, world.choose_device("auto"), args.folder)
