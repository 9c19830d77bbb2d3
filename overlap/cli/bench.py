"""`overlap bench`."""

from overlap import config_file
from overlap.cli import bench_report, job
from overlap.errors import ConfigError
from overlap.experiments import bench as benchmarks
from overlap.experiments import folder, named_model, timeline
from overlap.experiments.bench.setting import of as setting_of
from overlap.schedulers import Span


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
    report = bench_report.Report()
    console = report.console
    for point, settings in config_file.sweep_points(config):
        # Summed, as the baselines leave them.
        with job.running(settings.updated({"runtime.expert_grads": "sum"})) as runtime:
            console.quiet = runtime.rank > 0
            if runtime.rank == 0 and report.path is None:
                report.path = folder.prepare(folder.named("bench", out), config, bench_report.FILE)
            setting = setting_of(runtime)
            console.rule(" ".join(f"{key}={value}" for key, value in point.items()))
            console.print(f"{setting['card']}; {runtime}")
            if link := setting.get("mirrored_link"):
                even = ", and no imbalance between ranks" * (runtime.config.mirror_rank is None)
                network = setting.get("mirrored_network")
                hops = f"Two hops across {network}" if network else "One hop"
                console.print(f"Mirrored link: {link}. {hops}{even}.")
            report.begin(settings.values_of(point), setting)
            for table in benchmarks.run(named_model.sized(settings), runtime):
                before, setting = setting, setting_of(runtime)
                report.add(table, **setting)
                if setting != before:  # a layer's first call settles an automatic budget
                    console.print(f" This ran on {runtime}.")
                if trace and table.timeline:
                    everyones = runtime.engine.group.gather(table.timeline, "collect the traces")
                    name = " ".join([table.name, *(f"{k}={v}" for k, v in point.items())])
                    timelines |= {f"{name}, rank {r}": one for r, one in enumerate(everyones)}
    if not any(point["tables"] for point in report.points):
        raise ConfigError("bench.tables: transfers needs several ranks, and lanes needs a GPU")
    console.print(f"\nWrote {report.path}")
    if report.path and timelines:
        timeline.write(path := report.path.with_name(timeline.TRACE_FILE), timelines)
        console.print(f"Wrote {path}")
