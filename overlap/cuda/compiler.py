"""Compiles a kernel with NVRTC. Needs no GPU."""

import ctypes
import functools
import hashlib
import importlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overlap.cuda import packages
from overlap.errors import DeviceError

PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Source:
    """One variant of a kernel, which is a function of `(Args, Status)` in a `.cu` file."""

    #: Relative to the package.
    file: str
    entry: str
    #: The Python side of the file's `Args`. The compiler checks that the two agree.
    arguments: type[ctypes.Structure]
    defines: tuple[tuple[str, str | int], ...] = ()

    def text(self) -> str:
        """The file, followed by assertions on the layout of its `Args`."""
        checks = [f"static_assert(sizeof(Args) == {ctypes.sizeof(self.arguments)});"]
        for name, *_ in self.arguments._fields_:
            field = getattr(self.arguments, name)
            checks.append(f"static_assert(__INTADDR__(&((Args*)0)->{name}) == {field.offset});")
            checks.append(f"static_assert(sizeof(Args::{name}) == {field.size});")
        return "\n".join([(PACKAGE / self.file).read_text(), *checks])

    def options(self, architecture: str) -> list[str]:
        """The compiler's flags, less the include path, which does not change the result."""
        return [
            f"--gpu-architecture={architecture}",
            "--std=c++20",
            "--ptxas-options=-v",
            *(f"-D{name}={value}" for name, value in self.defines),
        ]

    def fingerprint(self, architecture: str) -> str:
        """A name that changes with the source, its headers, the flags and the compiler."""
        return fingerprint(self.text(), *self.options(architecture), str(_nvrtc("nvrtcVersion")))

    def compile(self, architecture: str) -> bytes:
        """Its machine code."""
        return build(self, architecture).cubin


def fingerprint(*parts: str) -> str:
    """A file name that changes with any of the parts, and with any of the package's headers."""
    return hashlib.sha256("\0".join([*parts, _headers()]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Build:
    """What the compiler made."""

    cubin: bytes
    ptx: str
    log: str

    @property
    def registers(self) -> int:
        """For each thread, at launch."""
        return int(re.findall(r"Used (\d+) registers", self.log)[0])

    @property
    def shared_bytes(self) -> int:
        """Without what a launch adds."""
        return sum(map(int, re.findall(r"(\d+) bytes smem", self.log)))

    @property
    def local_bytes(self) -> int:
        """Spilled registers and arrays that did not stay in registers."""
        return sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", self.log)))


@functools.cache
def _headers() -> str:
    return "".join(path.read_text() for path in sorted(PACKAGE.rglob("*.cuh")))


@functools.cache
def _bindings() -> Any:
    """NVRTC, or how to install it. A CUDA build of torch brings it, and a CPU build does not."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as error:
        major = packages.cuda_major()
        library = "nvidia-cuda-nvrtc-cu12" if major == "12" else f'"nvidia-cuda-nvrtc=={major}.*"'
        raise DeviceError(
            f'compiling a kernel needs NVRTC: pip install "cuda-bindings=={major}.*" {library} '
            "nvidia-cuda-nvdisasm"
        ) from error
    return nvrtc


def _nvrtc(name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_bindings(), name)(*arguments)
    if status != 0:
        raise DeviceError(f"{name} failed with {status.name}")
    return results


def _read(program: Any, what: str) -> bytes:
    (size,) = _nvrtc(f"nvrtcGet{what}Size", program)
    content = bytearray(size)
    _nvrtc(f"nvrtcGet{what}", program, content)
    return bytes(content)


def _read_text(program: Any, what: str) -> str:
    return _read(program, what).rstrip(b"\0").decode()


def build(source: Source, architecture: str) -> Build:
    """Compile `source` for an architecture such as `sm_90a`."""
    # Where there is a driver, NVRTC has a cache of its own, whose hits leave the log empty.
    uncached = ["--no-cache"] * (_nvrtc("nvrtcVersion") >= [12, 9])
    options = [flag.encode() for flag in (*source.options(architecture), *uncached, f"-I{PACKAGE}")]
    text, name = source.text().encode(), source.file.encode()
    (program,) = _nvrtc("nvrtcCreateProgram", text, name, 0, [], [])
    try:
        try:
            _nvrtc("nvrtcCompileProgram", program, len(options), options)
        except DeviceError as error:
            log = _read_text(program, "ProgramLog")
            raise DeviceError(f"cannot compile {source.file} for {architecture}:\n{log}") from error
        return Build(
            _read(program, "CUBIN"), _read_text(program, "PTX"), _read_text(program, "ProgramLog")
        )
    finally:
        _nvrtc("nvrtcDestroyProgram", program)
