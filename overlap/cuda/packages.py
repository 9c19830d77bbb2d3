"""The optional packages of the GPU path: which are installed, and how to get the right ones."""

import functools
import importlib
import importlib.metadata
from pathlib import Path
from typing import Any

import torch

from overlap.errors import DeviceError


def cuda_major() -> str:
    """The CUDA that torch is built for; for a CPU build, that of PyPI's."""
    return (torch.version.cuda or "13").split(".")[0]


def installed(package: str) -> str | None:
    """The version of a distribution, if it is there."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def install_extra(extra: str | None = None) -> str:
    """pip knows our name only once we are installed, so a bare checkout goes by its folder."""
    project = "moe-overlap" if installed("moe-overlap") else Path(__file__).resolve().parents[2]
    extra = extra or f"cu{cuda_major()}"
    return f'pip install "{project}[{extra}]"'


@functools.cache
def require(name: str) -> Any:
    """Import a module that the CUDA extra brings, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DeviceError(f"the GPU path needs {name}: {install_extra()}") from error


def mismatch() -> str | None:
    """Which packages were built for another CUDA than torch's, and the command that mends it."""
    if torch.version.cuda is None:
        return None
    ours = cuda_major()
    other = "13" if ours == "12" else "12"
    wrong: list[str] = []
    overwritten: list[str] = []
    for package in ("cupy-cuda{}x", "nvidia-nccl-cu{}"):
        if installed(package.format(other)):
            wrong.append(package.format(other))
            # The two share their files, so removing one breaks the other.
            overwritten += filter(installed, [package.format(ours)])
    if (installed("cuda-bindings") or ours).split(".")[0] != ours:
        wrong.append("cuda-bindings")
    if not wrong:
        return None
    return (
        f"torch is built for CUDA {torch.version.cuda}, unlike {' and '.join(wrong)}: "
        f"pip uninstall -y {' '.join(wrong + overwritten)} && "
        f'{install_extra()} "cuda-bindings=={ours}.*"'
    )


def check_extra() -> None:
    """Refuse a CUDA extra that is missing, or is not the one for this torch."""
    if problem := mismatch():
        raise DeviceError(problem)
    require("cupy")
