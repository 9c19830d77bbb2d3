"""Compiles a Triton kernel to machine code that a launch plan can call. Needs no GPU.

Triton's own launcher is not used. It costs the host several times as much as a plan's call, and it
needs a C compiler. Triton keeps what it has compiled in its own cache.
"""

import ctypes
import functools
import importlib
import re
from dataclasses import dataclass
from typing import Any

import torch

from overlap.cuda import driver
from overlap.errors import DeviceError

OLDEST = (3, 6)
#: Triton adds these parameters after a kernel's own: two pointers to scratch memory.
HIDDEN_PARAMETERS = 2

_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_ELEMENTS |= {torch.int32: "i32", torch.uint8: "u8"}
_NUMBERS: dict[Any, str] = {ctypes.c_int: "i32", ctypes.c_float: "fp32"}


@dataclass(frozen=True)
class TritonSource:
    """One variant of a `triton.jit` function of the fields of `arguments`, and then `VARIANT`.

    The first field is `visited`, which a plan fills as it does that of `Status` in `ptx.cuh`.
    """

    #: It is imported on first use, so that all else works without Triton.
    module: str
    entry: str
    arguments: type[ctypes.Structure]
    #: What each pointer points to.
    elements: tuple[tuple[str, torch.dtype], ...]
    #: Of what the compiler may take a field to be a multiple. For a pointer, in bytes.
    multiples: tuple[tuple[str, int], ...]
    #: A compile-time constant. Its `repr` is part of the cache's key.
    variant: Any
    warps: int
    stages: int

    def function(self) -> Any:
        """The `triton.jit` function."""
        return getattr(importlib.import_module(self.module), self.entry)

    def offsets(self) -> list[int]:
        """Those of the fields, in the order of the parameters."""
        return [getattr(self.arguments, name).offset for name, *_ in self.arguments._fields_]


@dataclass(frozen=True)
class TritonBuild:
    """What the compiler made, and what a launch has to ask for."""

    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int


@functools.cache
def triton_obstacle() -> str | None:
    """What is wrong with the installed Triton, if anything."""
    try:
        version = importlib.import_module("triton").__version__
    except ImportError:
        return "Triton, which is not installed"
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        return f"Triton {OLDEST[0]}.{OLDEST[1]} or newer, not {version}"
    return None


def build_triton(source: TritonSource, architecture: str) -> TritonBuild:
    """Compile `source` for an architecture such as `sm_80`."""
    import triton
    from triton.backends.compiler import GPUTarget

    function, elements = source.function(), dict(source.elements)
    signature = {
        name: _NUMBERS.get(kind) or f"*{_ELEMENTS[elements[name]]}"
        for name, kind, *_ in source.arguments._fields_
    }
    assert function.arg_names == [*signature, "VARIANT"]
    hints = {
        (function.arg_names.index(name),): [["tt.divisibility", multiple]]
        for name, multiple in source.multiples
    }
    program = triton.compiler.ASTSource(
        function, {**signature, "VARIANT": "constexpr"}, {"VARIANT": source.variant}, hints
    )
    target = GPUTarget("cuda", driver.sm_version(architecture), 32)
    failure = f"Triton {triton.__version__} cannot build {source.entry} for {architecture}"
    advice = "set kernels to torch to do without it"
    options = {"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": True}
    try:
        built = triton.compile(program, target, options)
    except Exception as error:  # its passes, its assembler and its cache each raise their own
        raise DeviceError(f"{failure}; {advice}:\n{error}") from error
    facts, ptx = built.metadata, built.asm["ptx"]
    wants_scratch = facts.global_scratch_size or facts.profile_scratch_size
    if wants_scratch or not _takes_its_arguments(source, ptx):
        raise DeviceError(f"{failure} with the parameters that we pass; {advice}")
    return TritonBuild(built.asm["cubin"], ptx, 32 * facts.num_warps, facts.shared)


def _takes_its_arguments(source: TritonSource, ptx: str) -> bool:
    """Triton does not promise how a kernel is called, so each build is checked."""
    parameters = ptx.partition(f".entry {source.entry}(")[2].partition(")")[0]
    bits = [int(size) for size in re.findall(r"\.param \.[a-z](\d+)", parameters)]
    ours = [8 * ctypes.sizeof(kind) for _, kind, *_ in source.arguments._fields_]
    return bits == [*ours, *[64] * HIDDEN_PARAMETERS]
