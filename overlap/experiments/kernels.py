"""The kernels by name, and each at its three levels. Needs no GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from overlap.a2a.ops import kernels as a2a
from overlap.a2a.spares import kernels as spares
from overlap.a2a.throttle import THROTTLE
from overlap.cuda import Source
from overlap.cuda.compiler import PACKAGE, Build
from overlap.errors import DeviceError
from overlap.experts.convert import convert_source, has_fp8
from overlap.experts.few_tokens.forward import gemv_source
from overlap.experts.fused import kernels as fused
from overlap.experts.hopper import kernels as experts
from overlap.experts.hopper import quantizers
from overlap.router.fused import route_source

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")


@dataclass(frozen=True)
class Kernel:
    """The variant for aligned bf16 rows on eight ranks."""

    source: Source
    #: The most that a launch asks for; None if that depends on the layer.
    dynamic_shared_bytes: int | None = 0

    def cuda(self) -> str:
        """The file, after the macros that pick this variant."""
        macros = "".join(f"#define {name} {value}\n" for name, value in self.source.defines)
        return macros + (PACKAGE / self.source.file).read_text()


def catalogue(architecture: str) -> dict[str, Kernel]:
    """The kernels that run on a kind of GPU."""
    hopper, bf16 = architecture == "sm_90a", torch.bfloat16
    buffers = 32 * a2a.BULK_SLICE_BYTES * hopper
    kernels = {
        "route": Kernel(route_source(bf16, False), None),
        "route.backward": Kernel(route_source(bf16, True), None),
        "count": Kernel(a2a.COUNT, None),
        "place": Kernel(a2a.PLACE, None),
        "signal": Kernel(a2a.SIGNAL),
        "dispatch": Kernel(a2a.dispatch_source(hopper, 16, 8), buffers),
        "copy": Kernel(a2a.copy_source(hopper, 16), buffers),
        "combine": Kernel(a2a.combine_source(bf16, 16, 8)),
        "plan": Kernel(spares.PLAN, None),
        "assign": Kernel(spares.ASSIGN),
        "lend": Kernel(spares.lend_source(hopper, 16), buffers),
        "collect": Kernel(spares.collect_source(bf16, 16)),
        "throttle": Kernel(THROTTLE),
    }
    if has_fp8(architecture):
        for name, pack in (("convert.pack", True), ("convert.unpack", False)):
            kernels[name] = Kernel(convert_source(pack, bf16))
    kernels["sort"] = Kernel(fused.SORT, None)
    if hopper:
        for product in experts.PRODUCTS:
            source = experts.gemm_source(product, bf16)
            kernels[f"gemm.{product}"] = Kernel(source, experts.GEMM_SHARED_BYTES)
        for job in quantizers.JOBS:
            kernels[f"quantize_picks.{job}"] = Kernel(quantizers.picks_source(job, bf16))
        kernels["quantize_weights"] = Kernel(quantizers.weights_source(bf16))
    for name, up in (("gemv.Up", True), ("gemv.Down", False)):
        kernels[name] = Kernel(gemv_source(up, bf16), None)
    for job in fused.BIAS_JOBS:
        kernels[f"biases.{job}"] = Kernel(fused.bias_source(job, bf16))
    kernels["sum_picks"] = Kernel(fused.sum_source(bf16))
    return kernels


def _disassembler() -> str:
    """NVIDIA's own package, the toolkit's, or the copy that torch's Triton brings."""
    inside = ("nvidia/cu13/bin", "triton/backends/nvidia/bin")
    folders = [str(Path(root, folder)) for folder in inside for root in sys.path]
    found = shutil.which("nvdisasm", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        raise DeviceError("SASS needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    return found


def sass(build: Build) -> str:
    """The machine code as text."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.cubin)
        file.flush()
        done = subprocess.run([_disassembler(), "-c", file.name], capture_output=True, text=True)
    if done.returncode:
        raise DeviceError(
            f"nvdisasm failed ({done.stderr.strip()}): pip install --upgrade nvidia-cuda-nvdisasm"
        )
    return done.stdout
