"""`overlap bench`."""

import json
import platform
from dataclasses import asdict
from typing import Any

import rich.box
import rich.table
import torch
from rich.console import Console

from overlap import config_file, rendezvous
from overlap.cli import job
from overlap.errors import ConfigError
from overlap.experiments import bench as benchmarks
from overlap.runtime import Runtime

FORMAT_VERSION = 1


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _show(console: Console, table: benchmarks.Table) -> None:
    names = list(dict.fromkeys(name for row in table.rows for name in row.figures))
    grid = rich.table.Table(table.title, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for name in ("ms", "range", *names):
        grid.add_column(name, justify="right")
    for row in table.rows:
        figures = (_number(row.figures[name]) if name in row.figures else "" for name in names)
        spread = f"{row.ms.low:.2f} - {row.ms.high:.2f}"
        grid.add_row(row.name, f"{row.ms.median:.2f}", spread, *figures)
    console.print()
    console.print(grid)
    for line in (*(f"{name}: {value:.3f}" for name, value in table.summary.items()), *table.notes):
        console.print(f" {line}")


def _setting(runtime: Runtime) -> dict[str, Any]:
    """What the figures were measured on."""
    on_gpu = runtime.device.type == "cuda"
    setting = {
        "card": torch.cuda.get_device_name(runtime.device)
        if on_gpu
        else platform.machine() + " CPU",
        "torch": torch.__version__,
        "runtime": str(runtime),
        "comm_sms": runtime.partition.comm_sms,
        "compute_sms": runtime.partition.compute_sms,
    }
    if runtime.config.mirror:
        links = {"host": "PCIe, to host memory and back", "peer": "this GPU's own memory"}
        link = links.get(runtime.transport.name, "none") if on_gpu else "host memory"
        setting["mirrored_link"] = link
    return setting


def bench(
    arguments: job.Arguments = None, nproc: job.Processes = None, out: job.Out = None
) -> None:
    """Check the layer against the reference, then time it against its baselines."""
    on_cpu = not torch.cuda.is_available() or "runtime.device=cpu" in (arguments or [])
    config = job.read_config(arguments, "bench_cpu.yaml" if on_cpu else "bench_gpu.yaml")
    real_ranks = nproc not in (None, "1") or rendezvous.size() > 1
    if real_ranks and not job.names_file(arguments):
        config = config.updated({"runtime.mirror": None})
    if (ranks := job.count_ranks(nproc, config)) > 1:
        job.check_division(config, ranks)
        job.become_torchrun("bench", ranks, arguments, out)

    console = Console(markup=False, highlight=False, soft_wrap=True)
    points: list[dict[str, Any]] = []
    path = None
    for point, settings in config_file.sweep_points(config):
        # Summed, as the baselines leave them.
        with job.running(settings.updated({"runtime.expert_grads": "sum"})) as runtime:
            console.quiet = runtime.rank > 0
            if runtime.rank == 0:
                path = path or job.prepare(job.folder_for("bench", out), config, "bench.json")
            setting = _setting(runtime)
            console.rule(" ".join(f"{key}={value}" for key, value in point.items()))
            console.print(f"{setting['card']}; {runtime}")
            if link := setting.get("mirrored_link"):
                console.print(f"Mirrored link: {link}. One hop, and no imbalance between ranks.")
            values = settings.model_dump(mode="json")
            swept = {key: values[key.partition(".")[0]][key.partition(".")[2]] for key in point}
            points.append({"sweep": swept, **setting, "tables": []})
            for table in benchmarks.run(settings, runtime):
                _show(console, table)
                points[-1]["tables"].append(asdict(table))
                if path:
                    report = {"version": FORMAT_VERSION, "points": points}
                    path.write_text(json.dumps(report, indent=1) + "\n")
    if not any(point["tables"] for point in points):
        raise ConfigError("bench.tables: transfers needs several ranks, and lanes needs a GPU")
    console.print(f"\nWrote {path}")
