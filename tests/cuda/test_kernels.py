"""Every kernel compiles for every GPU, with no GPU here, and its PTX keeps the ordering rules."""

import functools
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from overlap.a2a.ops import kernels as a2a
from overlap.a2a.puts import gin
from overlap.a2a.spares import kernels as spares
from overlap.a2a.throttle import THROTTLE
from overlap.cuda import ELEMENTS, compiler
from overlap.cuda.compiler import PACKAGE, Build, build
from overlap.cuda.nvcc import Toolkit
from overlap.experts.convert import convert_source, has_fp8
from overlap.experts.few_tokens.forward import gemv_source
from overlap.experts.fused import kernels as fused
from overlap.experts.hopper import kernels as experts
from overlap.experts.hopper import quantizers
from overlap.router.fused import route_source
from tests.experts.problems import FORMS

ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
PORTABLE = [
    a2a.COUNT,
    a2a.PLACE,
    a2a.SIGNAL,
    *(a2a.copy_source(False, unit) for unit in (16, 4, 2)),
    *(a2a.dispatch_source(False, unit, 8) for unit in (16, 4, 2)),
    *(a2a.combine_source(dtype, unit, 8) for dtype in ELEMENTS for unit in (16, dtype.itemsize)),
]
PORTABLE += [
    spares.lend_source(False, 4),
    spares.collect_source(torch.bfloat16, 16),
    a2a.dispatch_source(False, 16, 8, True),
    a2a.combine_source(torch.bfloat16, 16, 8, True),
]
BULK = [a2a.copy_source(True, 16), a2a.dispatch_source(True, 16, 8)]
BULK += [spares.lend_source(True, 16)]
BULK += [a2a.copy_source(True, 16, True), a2a.dispatch_source(True, 16, 8, True)]
HALVES = (torch.bfloat16, torch.float16)
GEMMS = [experts.gemm_source(product, dtype) for product in experts.PRODUCTS for dtype in HALVES]
GEMMS += [experts.gemm_source(product, torch.bfloat16, 128) for product in experts.PRODUCTS[:6]]
GEMMS += [experts.gemm_source(product, torch.bfloat16, 128) for product in ("Shrink", "ShrinkGrad")]
GEMMS += [
    experts.gemm_source(product, torch.bfloat16, 256, True) for product in experts.PRODUCTS[:4]
]
GEMMS += [
    experts.gemm_source(product, torch.float16, 128, True) for product in experts.PRODUCTS[:6]
]
GEMMS += dict.fromkeys(
    experts.gemm_source(product, torch.bfloat16, 256, name == "gpt-oss", defines)
    for name, form in FORMS.items()
    for product in experts.PRODUCTS[:4]
    if (defines := experts.form_defines(product, form))
)
GEMMS += [
    experts.gemm_source(product, torch.bfloat16, form=fused.bank_defines(4, beside))
    for product, beside in (("Down", 0), ("UpGrad", 4), ("Fp8Rows", 0), ("Fp8Picks", 4))
]
BIASES = [fused.bias_source(job, dtype) for job in fused.BIAS_JOBS for dtype in HALVES]
BIASES += [fused.bias_source("Sums", torch.bfloat16, fused.bank_defines(4, 4))]
SPARES = [spares.PLAN, spares.collect_source(torch.float32, 4)]
SPARES += [spares.lend_source(False, unit) for unit in (2, 1)]
GEMVS = [gemv_source(up, dtype) for dtype in HALVES for up in (True, False)]
GEMVS += [
    gemv_source(True, torch.bfloat16, FORMS[name].activation) for name in ("gpt-oss", "relu2")
]
QUANTIZERS = [
    *(
        quantizers.picks_source("GateGrad", torch.bfloat16, FORMS[name].activation)
        for name in ("clamped", "gelu_tanh", "relu2", "llama4")
    ),
    *(quantizers.picks_source(job, dtype) for job in quantizers.JOBS for dtype in HALVES),
    *map(quantizers.weights_source, ELEMENTS),
]
HOPPER = [*BULK, fused.SORT, *map(fused.sum_source, HALVES), *GEMMS, *GEMVS, *BIASES, *QUANTIZERS]
CONVERTERS = [convert_source(pack, dtype) for pack in (True, False) for dtype in HALVES]
ROUTERS = [route_source(dtype, backward) for dtype in ELEMENTS for backward in (False, True)]
FUSED = [fused.SORT, fused.sum_source(torch.bfloat16), *GEMVS[:2], *BIASES[:4:2]]
VARIANTS = [
    *((source, arch) for source in FUSED for arch in ARCHITECTURES if arch != "sm_90a"),
    *((source, architecture) for source in PORTABLE for architecture in ARCHITECTURES),
    *((source, "sm_90a") for source in (*HOPPER, *ROUTERS[2:], *SPARES, spares.ASSIGN)),
    (a2a.dispatch_source(True, 16, 256), "sm_90a"),
    *((source, arch) for source in (THROTTLE, *ROUTERS[:2]) for arch in ARCHITECTURES),
    *((source, arch) for source in CONVERTERS for arch in filter(has_fp8, ARCHITECTURES)),
]


@functools.cache
def builds():
    """All at once, since the compiler lets other threads run."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return {variant: threads.submit(build, *variant) for variant in VARIANTS}


def built(source, architecture):
    return builds()[source, architecture].result()


def name(value):
    if isinstance(value, str):
        return value
    return "-".join([value.entry, *(str(setting) for _, setting in value.defines)])


def test_no_kernel_is_left_out():
    files = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.cu")}
    by_nvcc = gin.sources(Toolkit("", ""))  # tests/a2a/puts compiles those
    assert {source.file for source in (*dict(VARIANTS), *by_nvcc)} == files


@pytest.mark.parametrize(("source", "architecture"), VARIANTS, ids=name)
def test_compiles_without_spills_or_traps(source, architecture):
    result = built(source, architecture)
    assert "bytes spill stores" in result.log
    assert result.local_bytes == 0, result.log
    assert not re.search(r"\btrap;", result.ptx)
    assert "warning" not in result.log


@pytest.mark.parametrize("unit", [2, 1])
def test_a_narrow_unit_is_moved_at_its_own_width(unit):
    """A wider access would be misaligned."""
    ptx = built(spares.lend_source(False, unit), "sm_90a").ptx
    assert f"ld.global.u{8 * unit} " in ptx and f"st.global.u{8 * unit} " in ptx
    assert ("global.u16" in ptx) == (unit == 2)


def test_spills_are_seen():
    log = "ptxas . 8 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads"
    assert Build(b"", "", log).local_bytes == 20


@pytest.mark.parametrize("source", GEMMS, ids=name)
def test_the_gemms_keep_the_tensor_cores_busy(source):
    result = built(source, "sm_90a")
    assert "Performance Loss" not in result.log
    assert "setmaxnreg" not in result.log, "the compiler ignored it"


#: A load of rows or of counts. The routes and the words of progress are this GPU's own.
DATA = r"ld\.global\.(?:L1::no_allocate|cg|u32|u16)|cp\.async\.bulk\.shared"
STORE = r"st\.global(?!\.u8)|cp\.async\.bulk\.global"


def breaches(source, ptx):
    """The ordering rules that a kernel of an exchange does not keep."""
    last_release = ptx.rfind("st.release.sys")
    before, after = ptx[:last_release], ptx[last_release:]
    # The block's barrier, a system fence, the count in local memory, and another fence.
    leaving = r"bar\.sync.*fence\.acq_rel\.sys.*atom\.global\.inc.*fence\.acq_rel\.sys"
    atomics = len(re.findall(r"\s(?:atom|red)\.(?!shared)", ptx))
    rules = {
        "release": last_release > 0 and re.search(leaving, before, re.S),
        "no data after the release": not re.search(STORE, after.partition("\n$L__")[0]),
        "only its own two counters are atomic": atomics <= 2,
    }
    if source is not a2a.COUNT:
        # One block acquires at system scope and passes that on, and then the data may be read.
        entering = r"(?=.*ld\.acquire\.sys.*st\.release\.gpu)(?=.*ld\.acquire\.gpu)"
        reads = source.entry in ("copy", "combine", "collect")
        first_read = re.search(DATA, ptx) if reads else None
        entry = ptx[: first_read.start()] if first_read else before
        rules["acquire"] = re.match(entering, before, re.S) and "ld.acquire" in entry
        rules["coherent loads"] = "ld.global.nc" not in ptx
    if source in BULK:
        first_copy = ptx.index("cp.async.bulk.shared")
        tail = ptx[ptx.rindex("cp.async.bulk.wait_group.read") : last_release]
        done = r"cp\.async\.bulk\.wait_group 0;.*fence\.proxy\.async;.*bar\.sync"
        rules["proxy fence before"] = "fence.proxy.async" in ptx[:first_copy]
        rules["proxy fence after"] = re.search(done, tail, re.S)
    return [rule for rule, kept in rules.items() if not kept]


@pytest.mark.parametrize("source", [*PORTABLE, *BULK, *SPARES], ids=name)
def test_signals_are_acquired_before_the_data_and_released_after_it(source):
    assert breaches(source, built(source, "sm_90a").ptx) == []


COMBINE = a2a.combine_source(torch.bfloat16, 16, 8)


@pytest.mark.parametrize(
    ("source", "file", "right", "wrong", "rule"),
    [
        (COMBINE, "combine.cu", "args.handshake.acquire(status)", "true", "acquire"),
        (BULK[0], "copy.cu", "args.handshake.acquire(status)", "true", "acquire"),
        (BULK[1], "dispatch.cu", "args.handshake.acquire(status)", "true", "acquire"),
        (COMBINE, "handshake.cuh", "ld_acquire_sys(words", "*(words", "acquire"),
        (COMBINE, "handshake.cuh", "      fence_acq_rel_sys();\n", "", "release"),
        (a2a.SIGNAL, "signal.cu", "args.handshake.release();", "", "release"),
        (BULK[1], "dispatch.cu", "mover.finish();", "", "proxy fence after"),
        (
            BULK[0],
            "mover.cuh",
            "fence_proxy_async();\n    __syncwarp",
            "__syncwarp",
            "proxy fence before",
        ),
    ],
    ids=name,
)
def test_a_planted_breach_is_found(tmp_path, monkeypatch, source, file, right, wrong, rule):
    for folder in ("a2a", "cuda"):
        shutil.copytree(PACKAGE / folder, tmp_path / folder)
    path = tmp_path / "a2a/ops" / file
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    assert all(job.result() for job in builds().values())  # none may see the planted files
    monkeypatch.setattr(compiler, "PACKAGE", tmp_path)
    assert rule in breaches(source, build(source, "sm_90a").ptx)


@pytest.mark.parametrize(
    "source", [fused.SORT, *GEMMS, *GEMVS, *BIASES, *QUANTIZERS, *CONVERTERS], ids=name
)
def test_the_experts_read_received_rows_coherently(source):
    assert "ld.global.nc" not in built(source, "sm_90a").ptx


@pytest.mark.parametrize("source", [*BULK, *GEMMS], ids=name)
def test_every_wait_has_a_deadline(source):
    ptx = built(source, "sm_90a").ptx
    clocks = ptx.count("globaltimer_lo")
    assert ptx.count("mbarrier.try_wait") == clocks > 0
    assert ("ld.acquire.gpu" in ptx) == (ptx.count("globaltimer") > clocks)
