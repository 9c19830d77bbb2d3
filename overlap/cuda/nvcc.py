"""Compiles against NCCL's headers, with nvcc. Needs no GPU.

NVRTC must not see them: it ignores `packed`, and would give a network card's work entries the
wrong size.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from overlap.cuda import cache, packages
from overlap.cuda.compiler import PACKAGE, Source, fingerprint
from overlap.errors import DeviceError


@dataclass(frozen=True)
class Toolkit:
    """The path of nvcc, and the folder of NCCL's headers."""

    nvcc: str
    nccl_headers: str

    @classmethod
    def installed(cls) -> "Toolkit":
        """From wheels, from conda or from the system."""
        finder = packages.require("cuda.pathfinder")
        finds_programs = hasattr(finder, "find_nvidia_binary_utility")
        if not (nvcc := finds_programs and finder.find_nvidia_binary_utility("nvcc")):
            raise DeviceError(f"nvcc is missing: {packages.install_extra('gin')}")
        if not (headers := finder.find_nvidia_header_directory("nccl")):
            raise DeviceError(f"NCCL's headers are missing: {packages.install_extra()}")
        return cls(nvcc, headers)

    def _run(self, *arguments: str) -> str:
        done = subprocess.run([self.nvcc, *arguments], capture_output=True, text=True, check=False)
        if done.returncode:
            raise DeviceError(
                f"nvcc, which needs g++, failed with the headers in {self.nccl_headers}:\n"
                + (done.stderr + done.stdout)[:2000]
            )
        return done.stdout

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the version of either."""
        if not Path(self.nccl_headers, "nccl_device", "gin.h").exists():
            raise DeviceError(
                f"the NCCL in {self.nccl_headers} cannot send from kernels: that needs 2.28.7"
            )
        return self._run("--version") + Path(self.nccl_headers, "nccl.h").read_text("utf-8")

    def compile(self, name: str, text: str, *options: str) -> bytes:
        """What nvcc makes of a file of that name and text."""
        with tempfile.TemporaryDirectory() as folder:
            source, made = Path(folder, Path(name).name), Path(folder, "made")
            source.write_text(text, "utf-8")
            folders = (f"-I{PACKAGE}", f"-I{self.nccl_headers}")
            self._run("--std=c++17", *folders, *options, "-o", str(made), str(source))
            return made.read_bytes()


@dataclass(frozen=True, kw_only=True)
class NcclSource(Source):
    """A kernel that calls NCCL's device API."""

    toolkit: Toolkit

    def fingerprint(self, architecture: str) -> str:
        return fingerprint(self.text(), architecture, self.toolkit.identity)

    def compile(self, architecture: str) -> bytes:
        return self.toolkit.compile(self.file, self.text(), "--cubin", f"-arch={architecture}")


@functools.cache
def host_library(file: str, toolkit: Toolkit) -> ctypes.CDLL:
    """A C++ file of the package, loaded. It links to nothing of CUDA's or NCCL's."""
    text = (PACKAGE / file).read_text("utf-8")
    options = ("--shared", "-Xcompiler=-fPIC", "--cudart=none", "--cudadevrt=none")
    name = f"{Path(file).stem}-{fingerprint(text, toolkit.identity, os.uname().machine)}"
    code = cache.kept(name, functools.partial(toolkit.compile, file, text, *options))
    # It stays open, since the loader knows a library by its path.
    descriptor = os.memfd_create(name)
    with open(descriptor, "wb", closefd=False) as memory:
        memory.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
