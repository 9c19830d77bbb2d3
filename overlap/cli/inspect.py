"""`overlap inspect`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import rich.box
import rich.table
import typer
from rich.console import Console

from overlap.config_errors import not_one_of
from overlap.cuda.compiler import build
from overlap.errors import ConfigError
from overlap.experiments import kernels

_LEVELS = ("cuda", "ptx", "sass")


def inspect(
    kernel: Annotated[str | None, typer.Argument(help="By default, all of them.")] = None,
    level: Annotated[str | None, typer.Option(help="cuda, ptx or sass.")] = None,
    arch: Annotated[str, typer.Option(help="The kind of GPU.")] = "sm_90a",
) -> None:
    """List the kernels with their registers, or print their code. Needs no GPU."""
    arch, level = {"sm_90": "sm_90a"}.get(arch.lower(), arch.lower()), level and level.lower()
    if arch not in kernels.ARCHITECTURES:
        raise ConfigError(f"--arch: {not_one_of(arch, kernels.ARCHITECTURES)}")
    if level is not None and level not in _LEVELS:
        raise ConfigError(f"--level: {not_one_of(level, _LEVELS)}")
    every = kernels.catalogue(arch)
    chosen = {
        name: one
        for name, one in every.items()
        if kernel is None or kernel.lower() in (name.lower(), one.source.entry)
    }
    if not chosen:
        raise ConfigError(f"the kernel for {arch}: {not_one_of(kernel, every)}")

    if level == "cuda":
        for name, one in chosen.items():
            print(f"// {name}: overlap/{one.source.file}\n{one.cuda()}")
        return
    with ThreadPoolExecutor() as threads:
        builds = list(threads.map(lambda one: build(one.source, arch), chosen.values()))
    if level is not None:
        for name, built in zip(chosen, builds, strict=True):
            print(f"// {name} for {arch}\n{built.ptx if level == 'ptx' else kernels.sass(built)}")
        return

    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    table.add_column(arch, no_wrap=True)
    for column in ("registers", "shared bytes", "+ at launch, up to", "spilled bytes"):
        table.add_column(column, justify="right")
    for (name, one), built in zip(chosen.items(), builds, strict=True):
        dynamic = "by layer" if one.dynamic_shared_bytes is None else one.dynamic_shared_bytes
        figures = (built.registers, built.shared_bytes, dynamic, built.local_bytes)
        table.add_row(name, *map(str, figures))
    Console(highlight=False).print(table)
