"""What the commands that run a job share: their arguments and their ranks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from overlap import config_file
from overlap.config import NO_MIRROR, Config
from overlap.distributed import launcher, rendezvous
from overlap.errors import ConfigError
from overlap.experiments import folder, named_model
from overlap.experiments.sweep.live import CONNECTIONS
from overlap.experiments.sweep.runner import Job
from overlap.experiments.sweep.subjects import open_harness
from overlap.runtime import Runtime

DEFAULTS = Path(__file__).parent / "defaults"
_CPU_RANKS = 2
#: What the benchmarks read of the other sections. They run neither a router nor an optimizer.
_ALSO_MEASURED = (
    "router.groups",
    "router.top_groups",
    "train.global_batch",
    "train.microbatches",
    "train.seed",
    "train.seq_len",
)
#: A named model has its own sizes and its own router.
_NOT_FOR_NAMED_MODELS = (
    *named_model.SIZES,
    *named_model.UNUSED,
    "bench.routing",
    "bench.routing_layer",
    "bench.skew",
)

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A YAML file, then settings that override it, such as runtime.comm_sms=8.",
        show_default=False,
    ),
]
Processes = Annotated[
    str | None,
    typer.Option(
        "--nproc",
        metavar="N",
        help=f"Start N ranks here. auto: one for each GPU, else {_CPU_RANKS} on the CPU.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="DIR", help="Where results go. By default a new folder in runs/."
    ),
]
Trace = Annotated[
    bool, typer.Option("--trace", help="Also write trace.json, for https://ui.perfetto.dev.")
]


def names_file(arguments: list[str] | None) -> bool:
    """Whether the first argument is a config file, and not a setting."""
    return arguments is not None and any("=" not in a or os.path.isfile(a) for a in arguments[:1])


def read_config(arguments: list[str] | None, default: str) -> Config:
    """The config that the command line describes."""
    overrides = list(arguments or [])
    path = overrides.pop(0) if names_file(arguments) else DEFAULTS / default
    config = config_file.load(path, overrides)
    named_model.check(config)
    return config


def sets(arguments: list[str] | None, key: str) -> bool:
    """Whether the command line gives this key a value."""
    return any(argument.partition("=")[0].strip() == key for argument in arguments or ())


def count_ranks(nproc: str | None, config: Config) -> int:
    """How many ranks this process has to start; 1 if it is itself a rank."""
    if nproc is None:
        return 1
    if rendezvous.launcher():
        raise ConfigError("--nproc: the launcher has started the ranks already; leave it out")
    if nproc == "auto":
        gpus = 0 if config.runtime.device == "cpu" else torch.cuda.device_count()
        return 1 if config.runtime.mirror else gpus or _CPU_RANKS
    if not nproc.isdecimal() or int(nproc) < 1:
        raise ConfigError(f"--nproc: must be auto or at least 1, not {nproc!r}")
    if int(nproc) > 1 and config.runtime.mirror:
        raise ConfigError("--nproc: a mirror is one process; set runtime.mirror=null")
    return int(nproc)


def check_division(config: Config, ranks: int) -> None:
    """Refuse now what each of the ranks would refuse later."""
    config = named_model.sized(config)
    config.router.check_groups(config.model.num_experts, config.model.top_k)
    ranks = config.runtime.ep_size or max(1, ranks // (config.runtime.pp_size or 1))
    if config.model.num_experts % ranks:
        raise ConfigError(
            f"model.num_experts: {config.model.num_experts} experts cannot be divided evenly "
            f"among {ranks} ranks"
        )


def run_ranks(
    command: str, ranks: int, arguments: list[str] | None, out: Path | None, trace: bool = False
) -> NoReturn:
    """Start the same command on each rank, and end as they do."""
    if out:
        with folder.writing(out):  # one line here, and not one from each rank
            out.mkdir(parents=True, exist_ok=True)
    options = [*(["--out", str(out)] if out else []), *["--trace"] * trace]
    program = [sys.executable, "-u", "-m", "overlap", command, *(arguments or []), *options]
    sys.exit(launcher.run(program, ranks))


def _is_unmeasured(key: str, config: Config) -> bool:
    if config.model.transformers and key in _NOT_FOR_NAMED_MODELS:
        return True
    if config.model.transformers and key == "train.wrapper":
        return False
    if key.startswith(("model.", "runtime.", "bench.")):
        return key == "model.shared_experts"
    return key not in _ALSO_MEASURED


def begin_experiment(
    command: str,
    arguments: list[str] | None,
    nproc: str | None,
    out: Path | None,
    trace: bool = False,
) -> Config:
    """The config of `bench`, `sweep` or `tune`, in each of the job's ranks."""
    on_cpu = not torch.cuda.is_available() or "runtime.device=cpu" in (arguments or [])
    subject = "model" if sets(arguments, "model.transformers") else "bench"
    config = read_config(arguments, f"{subject}_{'cpu' if on_cpu else 'gpu'}.yaml")
    if config.model.transformers and (own := {"blocks", "transformers"} & {*config.bench.tables}):
        raise ConfigError(f"bench.tables: {min(own)} builds its own model; use step")
    if command != "tune" and (idle := [key for key in config.sweep if _is_unmeasured(key, config)]):
        raise ConfigError(f"sweep.{idle[0]}: changes no measurement, so it cannot be swept")
    real = config.updated({f"runtime.{key}": None for key in NO_MIRROR})
    if max(count_ranks(nproc, real), rendezvous.size()) > 1 and not names_file(arguments):
        asked = config.runtime.transport if sets(arguments, "runtime.transport") else "auto"
        config = config.updated({"runtime.mirror": None, "runtime.transport": asked})
    if (ranks := count_ranks(nproc, config)) > 1:
        check_division(config, ranks)
        run_ranks(command, ranks, arguments, out, trace)
    return config


def make_room_for_streams() -> None:
    """Each budget has streams of its own, and two lanes in one hardware queue would take turns."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(CONNECTIONS))


def _require_same(config: Config, runtime: Runtime) -> None:
    # A file may have another name on each node.
    values = config.updated({"train.text": None}).model_dump(mode="json")
    values["model"]["transformers"] = named_model.fingerprint(config.model)
    runtime.engine.group.require_same(
        {f"{part}.{key}": value for part in values for key, value in values[part].items()}
    )


@contextmanager
def running(config: Config) -> Iterator[Runtime]:
    """The job's runtime. When a rank leaves a collective of PyTorch's, the error names it too."""
    with Runtime(**config.runtime.keywords()) as runtime:
        _require_same(config, runtime)
        with runtime.engine.group.naming_absent_ranks():
            yield runtime


@contextmanager
def experiment(command: str, config: Config, out: Path | None) -> Iterator[Job]:
    """Its own runtime only keeps the ranks in touch, while the subjects' come, fail and go."""
    device, timeout = config.runtime.device, 2 * config.runtime.timeout
    with Runtime(device=device, timeout=timeout, partition="off", ep_size=1) as runtime:
        _require_same(config, runtime)
        group = runtime.engine.group
        where = folder.agreed(command, out, group)
        yield Job(group, runtime.device, where, partial(open_harness, group=group))
