"""What the commands that run a job share: their arguments, their ranks and their folder."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from overlap import config_file, files
from overlap.config import Config
from overlap.distributed import launcher, rendezvous
from overlap.errors import ConfigError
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
    return config_file.load(path, overrides)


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
        with writing(out):  # one line here, and not one from each rank
            out.mkdir(parents=True, exist_ok=True)
    options = [*(["--out", str(out)] if out else []), *["--trace"] * trace]
    program = [sys.executable, "-u", "-m", "overlap", command, *(arguments or []), *options]
    sys.exit(launcher.run(program, ranks))


def _is_unmeasured(key: str) -> bool:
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
    config = read_config(arguments, "bench_cpu.yaml" if on_cpu else "bench_gpu.yaml")
    if command != "tune" and (idle := [key for key in config.sweep if _is_unmeasured(key)]):
        raise ConfigError(f"sweep.{idle[0]}: changes no measurement, so it cannot be swept")
    real = config.updated({"runtime.mirror": None, "runtime.link_gb_s": None})
    if max(count_ranks(nproc, real), rendezvous.size()) > 1 and not names_file(arguments):
        config = config.updated({"runtime.mirror": None})
    if (ranks := count_ranks(nproc, config)) > 1:
        check_division(config, ranks)
        run_ranks(command, ranks, arguments, out, trace)
    return config


def make_room_for_streams() -> None:
    """Each budget has streams of its own, and two lanes in one hardware queue would take turns."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def folder_for(command: str, out: Path | None) -> Path:
    """Where the results go. A job that torchrun may restart has to find its folder again."""
    job = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and job != "none"
    name = re.sub(r"[^\w.-]", "_", job) if restarts else time.strftime("%Y%m%d-%H%M%S")
    return out or Path("runs") / f"{command}-{name}"


def _require_same(config: Config, runtime: Runtime) -> None:
    # A file may have another name on each node.
    values = config.updated({"train.text": None}).model_dump(mode="json")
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
def coordinating(config: Config) -> Iterator[Runtime]:
    """A runtime that only keeps the ranks in touch, while others come, fail and go."""
    device, timeout = config.runtime.device, 2 * config.runtime.timeout
    with Runtime(device=device, timeout=timeout, partition="off", ep_size=1) as runtime:
        _require_same(config, runtime)
        yield runtime


def prepare(
    folder: Path, config: Config, results: str, *, resume: bool = False, extend: bool = False
) -> Path:
    """Make the folder and write the config. Returns the path for `results`.

    The files of an earlier run there are kept, under numbered names, unless this one may `resume`
    it and has the same config. If this run will `extend` the results, they also stay in place.
    """
    path, settings = folder / results, folder / "config.yaml"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if resume and _holds(settings, config):
            return path
        number = 1
        while _numbered(path, number).exists() or _numbered(settings, number).exists():
            number += 1
        # Whatever needs room on the disk comes before the first rename.
        with files.drafted(settings, config_file.dump(config)):
            if path.exists() and extend:
                files.replace_file(_numbered(path, number), path.read_bytes())
            elif path.exists():
                path.rename(_numbered(path, number))
            if settings.exists():
                settings.rename(_numbered(settings, number))
    return path


def _numbered(path: Path, number: int) -> Path:
    return path.with_suffix(f".{number}{path.suffix}")


def _holds(path: Path, config: Config) -> bool:
    """By meaning, since an earlier release wrote fewer keys."""
    try:
        return config_file.dump(config_file.load(path)) == config_file.dump(config)
    except ConfigError:
        return False


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """A folder that cannot be written is a wrong setting, unless its disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in files.NO_ROOM:
            raise
        raise ConfigError(f"--out: cannot write to {folder}: {error.strerror}") from None
