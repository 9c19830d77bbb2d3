"""What checksums add to a save and a load, and how long a background save holds training up.

python launch/bench_checkpoints.py FOLDER [--gigabytes 1] [--rounds 30]

It also runs under torchrun. The saves go to a temporary folder inside FOLDER, beside bench.json.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import overlap
from overlap.cli.bench_report import publish
from overlap.experiments.bench.table import Row, Table, Timing
from overlap.integrations.checkpoint import checksums

HIDDEN, INTERMEDIATE, EXPERTS = 1024, 426, 8
#: A layer's fp32 weights, with AdamW's two moments.
LAYER_BYTES = 3 * 4 * EXPERTS * 3 * HIDDEN * INTERMEDIATE
CPU_TIME = "CPU time: "


class NoHash:
    def update(self, data: Any) -> None:
        pass

    def hexdigest(self) -> str:
        return ""


@contextmanager
def without_checksums() -> Iterator[None]:
    with (
        mock.patch.object(checksums.xxhash, "xxh3_64", NoHash),
        mock.patch.object(checksums, "verify", lambda *_, **__: None),
    ):
        yield


def forget_cached(folder: Path) -> None:
    """So that the next load reads from the disk, as a resumed job's does."""
    for path in folder.rglob("*.distcp"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(
    folder: Path, layers: int, rounds: int, runtime: overlap.Runtime
) -> dict[str, list[float]]:
    model = torch.nn.Sequential(
        *(overlap.MoE(HIDDEN, INTERMEDIATE, EXPERTS, 2, runtime) for _ in range(layers))
    )
    optimizer = torch.optim.AdamW(overlap.param_groups(model))
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, call: Callable[..., Any], **options: Any) -> Any:
        if runtime.world_size > 1:
            dist.barrier()
        start, cpu = time.perf_counter(), time.process_time()
        result = call(folder, model, optimizer, **options)
        seconds[name].append(time.perf_counter() - start)
        seconds[CPU_TIME + name].append(time.process_time() - cpu)
        return result

    for number in range(rounds + 1):
        for suffix in ("", " unchecked")[:: 1 if number % 2 else -1]:
            with without_checksums() if suffix else nullcontext():
                timed("save" + suffix, overlap.save_checkpoint)
                forget_cached(folder)
                timed("load from disk" + suffix, overlap.load_checkpoint)
                timed("load from cache" + suffix, overlap.load_checkpoint)
        timed("background", overlap.save_checkpoint, background=True).result()
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms up


def by_twos(times: list[float]) -> list[float]:
    return [first + second for first, second in zip(times[::2], times[1::2], strict=True)]


def table_of(clock: str, title: str, seconds: dict[str, list[float]]) -> Table:
    """A row for each call, with checksums and without."""
    rows = {
        name: Row(name, Timing.of(seconds[clock + name]).scaled(1e3))
        for name in seconds
        if not name.startswith(CPU_TIME)
    }
    for name in ("save", "load from disk", "load from cache"):
        # A disk's speed drifts by more than is measured here, and it matters which goes first.
        # So compare within each two rounds, which have both orders.
        checked, unchecked = (by_twos(seconds[clock + name + end]) for end in ("", " unchecked"))
        added = [one / other - 1 for one, other in zip(checked, unchecked, strict=True)]
        low, middle, high = statistics.quantiles(2 * added, method="inclusive")
        rows[name].figures.update({"checksums add": middle, "quartile 1": low, "quartile 3": high})
    summary = {"background / save": rows["background"].ms.median / rows["save"].ms.median}
    return Table("CPU time" if clock else "wall time", clock + title, list(rows.values()), summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if args.rounds < 2 or args.rounds % 2:
        parser.error("--rounds must be even, and at least 2")
    layers = max(1, round(args.gigabytes * 1e9 / LAYER_BYTES))
    args.folder.mkdir(parents=True, exist_ok=True)
    with overlap.Runtime(device=args.device) as runtime:
        made = [None if runtime.rank else tempfile.mkdtemp(dir=args.folder)]
        if runtime.world_size > 1:
            dist.broadcast_object_list(made)
        try:
            seconds = measure(Path(made[0]), layers, args.rounds, runtime)
        finally:
            if runtime.rank == 0:
                shutil.rmtree(made[0])
    if runtime.rank == 0:
        title = f"{layers * LAYER_BYTES / 1e9:.2f} GB on {runtime.world_size} rank(s)"
        tables = [table_of(clock, title, seconds) for clock in ("", CPU_TIME)]
        publish(tables, runtime.device, args.folder)


if __name__ == "__main__":
    main()
