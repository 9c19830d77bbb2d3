"""`overlap bench`."""

import json
from dataclasses import asdict
from typing import Any

from overlap import config_file
from overlap.cli import job, printing
from overlap.errors import ConfigError
from overlap.experiments import bench as benchmarks
from overlap.experiments import folder, named_model, timeline
from overlap.experiments.bench.setting import of as setting_of
from overlap.files import replace_file
from overlap.schedulers import Span

FORMAT_VERSION = 1


def bench(
    arguments: job.Arguments = None,
    nproc: job.Processes = None,
    out: job.Out = None,
    trace: job.Trace = False,
) -> None:
    """Check the layer against the reference, then time it against its baselines."""
    config = job.begin_experiment("bench", arguments, nproc, out, trace)
    if trace and not {"step", "blocks", "links"} & set(config.bench.tables):
        raise ConfigError("--trace: needs step, links or blocks in bench.tables")
    timelines: dict[str, list[Span]] = {}
    console = printing.plain_console()
    points: list[dict[str, Any]] = []
    path = None
    for point, settings in config_file.sweep_points(config):
        # Summed, as the baselines leave them.
        with job.running(settings.updated({"runtime.expert_grads": "sum"})) as runtime:
            console.quiet = runtime.rank > 0
            if runtime.rank == 0:
                path = path or folder.prepare(folder.named("bench", out), config, "bench.json")
            setting = setting_of(runtime)
            console.rule(" ".join(f"{key}={value}" for key, value in point.items()))
            console.print(f"{setting['card']}; {runtime}")
            if link := setting.get("mirrored_link"):
                even = ", and no imbalance between ranks" * (runtime.config.mirror_rank is None)
                network = setting.get("mirrored_network")
                hops = f"Two hops across {network}" if network else "One hop"
                console.print(f"Mirrored link: {link}. {hops}{even}.")
            points.append({"sweep": settings.values_of(point), **setting, "tables": []})
            for table in benchmarks.run(named_model.sized(settings), runtime):
                printing.show_table(console, table)
                points[-1]["tables"].append(asdict(table))
                del points[-1]["tables"][-1]["timeline"]
                if trace and table.timeline:
                    everyones = runtime.engine.group.gather(table.timeline, "collect the traces")
                    name = " ".join([table.name, *(f"{k}={v}" for k, v in point.items())])
                    timelines |= {f"{name}, rank {r}": one for r, one in enumerate(everyones)}
                if path:
                    report = {"version": FORMAT_VERSION, "points": points}
                    replace_file(path, json.dumps(report, indent=1) + "\n")
    if not any(point["tables"] for point in points):
        raise ConfigError("bench.tables: transfers needs several ranks, and lanes needs a GPU")
    console.print(f"\nWrote {path}")
    if path and timelines:
        timeline.write(path.with_name(timeline.TRACE_FILE), timelines)
        console.print(f"Wrote {path.with_name(timeline.TRACE_FILE)}")
