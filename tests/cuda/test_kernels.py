"""Every kernel compiles for every GPU, with no GPU here, and its PTX keeps the ordering rules."""

import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from overlap.a2a.ops import kernels as a2a
from overlap.a2a.throttle import THROTTLE
from overlap.cuda import ELEMENTS
from overlap.cuda.compiler import PACKAGE, Build, build
from overlap.experts.convert import convert_source, has_fp8
from overlap.experts.hopper import kernels as experts
from overlap.experts.hopper import quantizers

ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
PORTABLE = [
    a2a.PLAN,
    *(a2a.copy_source(False, unit) for unit in (16, 4, 2)),
    *(a2a.dispatch_source(False, unit, 8) for unit in (16, 4, 2)),
    *(a2a.combine_source(dtype, unit, 8) for dtype in ELEMENTS for unit in (16, dtype.itemsize)),
]
BULK = [a2a.copy_source(True, 16), a2a.dispatch_source(True, 16, 8)]
HALVES = (torch.bfloat16, torch.float16)
GEMMS = [experts.gemm_source(product, dtype) for product in experts.PRODUCTS for dtype in HALVES]
GEMMS += [experts.gemm_source(product, torch.bfloat16, 128) for product in experts.PRODUCTS[:6]]
QUANTIZERS = [
    *(quantizers.picks_source(job, dtype) for job in quantizers.JOBS for dtype in HALVES),
    *map(quantizers.weights_source, ELEMENTS),
]
HOPPER = [*BULK, experts.SORT, *map(experts.sum_source, HALVES), *GEMMS, *QUANTIZERS]
CONVERTERS = [convert_source(pack, dtype) for pack in (True, False) for dtype in HALVES]
VARIANTS = [
    *((source, architecture) for source in PORTABLE for architecture in ARCHITECTURES),
    *((source, "sm_90a") for source in HOPPER),
    (a2a.dispatch_source(True, 16, 256), "sm_90a"),
    *((source, arch) for source in (THROTTLE, a2a.LAY_OUT, a2a.CATCH_UP) for arch in ARCHITECTURES),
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
    assert {source.file for source, _ in VARIANTS} == files


@pytest.mark.parametrize(("source", "architecture"), VARIANTS, ids=name)
def test_compiles_without_spills_or_traps(source, architecture):
    result = built(source, architecture)
    assert "bytes spill stores" in result.log
    assert result.local_bytes == 0, result.log
    assert not re.search(r"\btrap;", result.ptx)
    assert "warning" not in result.log


def test_spills_are_seen():
    log = "ptxas . 8 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads"
    assert Build(b"", "", log).local_bytes == 20


@pytest.mark.parametrize("source", GEMMS, ids=name)
def test_the_gemms_keep_the_tensor_cores_busy(source):
    result = built(source, "sm_90a")
    assert "Performance Loss" not in result.log
    assert "setmaxnreg" not in result.log, "the compiler ignored it"


@pytest.mark.parametrize("source", [*PORTABLE, *BULK], ids=name)
def test_flags_are_released_at_system_scope_after_the_data(source):
    ptx = built(source, "sm_90a").ptx
    assert ptx.count("st.release.sys") == 1
    before, after = ptx.split("st.release.sys")
    # The block's barrier, a system fence, the count in local memory, and another fence.
    assert re.search(
        r"bar\.sync.*fence\.acq_rel\.sys.*atom\.global\.inc.*fence\.acq_rel\.sys", before, re.S
    )
    assert not re.search(r"st\.global|cp\.async\.bulk\.global", after)
    assert len(re.findall(r"\s(?:atom|red)\.(?!shared)", ptx)) == 1, "no atomics on remote memory"
    if source is not a2a.PLAN:
        assert "ld.acquire.sys" in before
        assert "ld.global.nc" not in ptx, "received rows need coherent loads"


@pytest.mark.parametrize("source", BULK, ids=name)
def test_bulk_copies_are_complete_and_fenced_before_the_flag(source):
    ptx = built(source, "sm_90a").ptx
    assert (
        ptx.index("ld.acquire.sys")
        < ptx.index("fence.proxy.async")
        < ptx.index("cp.async.bulk.shared")
    )
    tail = ptx[ptx.rindex("cp.async.bulk.wait_group.read") : ptx.index("st.release.sys")]
    assert re.search(r"cp\.async\.bulk\.wait_group 0;.*fence\.proxy\.async;.*bar\.sync", tail, re.S)


@pytest.mark.parametrize("source", [*BULK, *GEMMS], ids=name)
def test_every_wait_has_a_deadline(source):
    ptx = built(source, "sm_90a").ptx
    assert ptx.count("mbarrier.try_wait") == ptx.count("globaltimer") > 0
