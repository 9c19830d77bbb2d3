"""The portable kernels: their maths in Triton's interpreter, their code for each GPU, and on one.

Triton decides on import whether it interprets, so that is done in another process. It is done in
fp16, because the interpreter multiplies bf16 wrongly.
"""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import overlap
from overlap.cuda import Plan, Stream, driver, triton_compiler, triton_obstacle
from overlap.cuda.triton_compiler import build_triton
from overlap.errors import DeviceError
from overlap.experiments.kernels import ARCHITECTURES, sass
from overlap.experiments.sweep import tuner
from overlap.experts import Form, Kind, choose
from overlap.experts.fused.kernels import SIX_PRODUCTS
from overlap.experts.portable import tiling_for
from overlap.experts.portable.kernels import gemm_source
from tests.driver_stub import stubbed_driver
from tests.experts.emulator import emulated_kernels
from tests.experts.problems import FORMS, Problem, assert_copies_change_no_bit
from tests.ranks import shared_runtime

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")
EVERY_FORM = {"plain": Form(), **FORMS}


def assert_accurate(problem, ours, slack):
    theirs, exact = problem.run("torch"), problem.exact()
    for number, (got, other, want) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (got - want).norm() <= slack * (other - want).norm() <= 0.3 * want.norm(), number


def assert_adds_to_totals(plain, run):
    totals = [torch.randn_like(grad) for grad in plain[3:5]]
    want = [total + grad for total, grad in zip(totals, plain[3:5], strict=True)]
    assert all(map(torch.equal, plain[:3], run(totals=totals)))
    assert all(map(torch.equal, totals, want))
    assert all(map(torch.equal, plain[:3] + plain[5:], run(frozen=True)))


def assert_a_nan_stays_with_its_expert(problem, run):
    problem.ids[:] = 0
    problem.ids[-1], problem.x[-1], problem.grad[-1] = 1, torch.nan, torch.nan
    out, _, _, gate_up, down, *_ = run()
    assert out[-1].isnan().all() and gate_up[1].isnan().all()
    assert out[:-1].isfinite().all() and gate_up[0].isfinite().all() and down[0].isfinite().all()


# In the interpreter


def start_interpreting():
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN


@pytest.fixture(scope="module")
def interpreter():
    pytest.importorskip("triton", "3.7")  # an older interpreter fails with NumPy 2.4
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(start_interpreting).result()
        yield lambda *call: pool.submit(*call).result()


def interpreted(seed, sizes, form="plain", architecture="sm_80"):
    problem = Problem(seed, torch.float16, device="cpu", form=EVERY_FORM[form], sizes=sizes)

    def run(sms=3, **options):
        with emulated_kernels(architecture):
            return problem.run("portable", sms, **options)

    return problem, run


def drop_picks_at_a_limit(problem):
    """There a rounding decides whether a gradient passes, and one such would be all the error."""
    weights, ids = problem.weights, problem.ids.long()
    outputs = torch.einsum("rh,rkoh->rko", problem.x.double(), weights.gate_up.double()[ids])
    if weights.gate_up_bias is not None:
        outputs += weights.gate_up_bias[ids]
    problem.ids[((outputs.abs() - weights.activation.limit).abs() < 2e-3).any(2)] = -1
    assert (problem.ids >= 0).sum() > (ids >= 0).sum() / 2


def accurate(*case):
    problem, run = interpreted(*case)
    drop_picks_at_a_limit(problem)
    assert_accurate(problem, run(), 1.5)


@pytest.mark.parametrize(
    ("seed", "sizes", "architecture"),
    [
        pytest.param(1, (20, 8, 8, 5, 2), "sm_89", id="empty experts"),
        pytest.param(6, (40, 264, 264, 1, 5), "sm_80", id="ragged wide tiles"),
        pytest.param(2, (30, 136, 72, 2, 2), "sm_89", id="chunks"),
        pytest.param(6, (700, 136, 8, 1, 2), "sm_89", id="two bands", marks=pytest.mark.slow),
        pytest.param(2, (90, 264, 264, 2, 5), "sm_80", id="all at once", marks=pytest.mark.slow),
    ],
)
def test_the_maths(interpreter, seed, sizes, architecture):
    interpreter(accurate, seed, sizes, "plain", architecture)


@pytest.mark.quick(architecture="sm_89")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89"])
@pytest.mark.parametrize("form", FORMS)
def test_the_maths_of_other_forms(interpreter, form, architecture):
    interpreter(
        accurate, 6, (30, 40, 136 if architecture == "sm_80" else 72, 2, 2), form, architecture
    )


def repeatable():
    problem, run = interpreted(6, (30, 136, 8, 2, 2), "gpt-oss", "sm_89")
    assert_adds_to_totals(run(1), run)  # on 3 SMs
    assert_a_nan_stays_with_its_expert(problem, run)


def test_sm_counts_totals_frozen_weights_and_nans(interpreter):
    interpreter(repeatable)


def with_copies():
    assert_copies_change_no_bit(interpreted(2, (20, 8, 8, 5, 2), "gpt-oss", "sm_89")[1])


def test_copies_change_no_bit(interpreter):
    interpreter(with_copies)


# The code

TENSOR_CORES = {"sm_90a": "wgmma.mma_async", "sm_100": "tcgen05.mma"}


def variants():
    """Each one once. Quick are the usual experts, and one other form. sm_86 is much like sm_89."""
    found = {}
    for form, dtype in (*((form, torch.bfloat16) for form in EVERY_FORM), ("plain", torch.float16)):
        for architecture in ARCHITECTURES:
            usual = (form, dtype) == ("plain", torch.bfloat16) and architecture != "sm_86"
            marks = (
                () if usual or (form, architecture) == ("gpt-oss", "sm_89") else pytest.mark.slow
            )
            for product in SIX_PRODUCTS:
                tile = tiling_for(architecture).tile
                variant = gemm_source(product, dtype, EVERY_FORM[form], tile), architecture
                name = f"{architecture}-{product}-{form}-{dtype}"
                found.setdefault(variant, pytest.param(*variant, id=name, marks=marks))
    return list(found.values())


def spilled_bytes(build, folder):
    from triton import knobs

    (path := folder / "kernel.cubin").write_bytes(build.cubin)
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@needs_triton
@pytest.mark.parametrize(("source", "architecture"), variants())
def test_each_variant_fits_and_keeps_the_tensor_cores_fed(source, architecture, tmp_path):
    build = build_triton(source, architecture)
    assert build.shared_bytes <= tiling_for(architecture).shared_bytes
    assert TENSOR_CORES.get(architecture, "mma.sync") in build.ptx
    # Both operands come 16 bytes at a time, and several steps ahead.
    tile = source.variant
    copies_a_step = (tile.rows + tile.columns) * tile.step * 2 // (16 * build.threads)
    assert build.ptx.count("cp.async.cg") >= source.stages * copies_a_step
    assert not re.search(r"st\.global\.b16|ld\.global\.nc|\batom\.global|\btrap;", build.ptx)
    assert spilled_bytes(build, tmp_path) <= 256


@needs_triton
def test_a_kernel_with_other_parameters_is_refused(monkeypatch):
    source = gemm_source("Down", torch.bfloat16, Form(), tiling_for("sm_89").tile)
    assert "HMMA" in sass(build_triton(source, "sm_89"))
    monkeypatch.setattr(triton_compiler, "HIDDEN_PARAMETERS", 3)
    with pytest.raises(DeviceError, match="parameters that we pass; set kernels to torch"):
        build_triton(source, "sm_89")


# The choice


def chosen(architecture, kernels="auto", sizes=(8, 128, 128), form=None, fp8=False):
    kind = Kind(torch.device("cuda"), torch.bfloat16, sizes, form or Form())
    with mock.patch.object(driver, "architecture", return_value=architecture):
        return str(choose(kind, 2, kernels, fp8=fp8))


@needs_triton
@pytest.mark.parametrize(
    ("architecture", "change", "start"),
    [
        *((name, {}, "portable") for name in ("sm_80", "sm_87", "sm_89", "sm_100", "sm_121")),
        ("sm_90a", {}, "hopper"),
        ("sm_90a", {"kernels": "portable"}, "portable"),
        ("sm_100", {"kernels": "torch"}, "torch (kernels is set to torch"),
        ("sm_75", {}, "torch (the fused kernels need a GPU from sm_80 on"),
        ("sm_80", {"form": Form(lora_ranks=(8, 8))}, "torch (only Hopper's own kernels take LoRA"),
        ("sm_89", {"fp8": True}, "torch (FP8's rounding without its speed: only Hopper's own"),
        ("sm_80", {"sizes": (2048, 8, 8)}, "portable"),
        ("sm_89", {"sizes": (1408, 8, 8)}, "torch (on this GPU the fused kernels take 1407"),
        ("sm_80", {"sizes": (1, 2**15, 2**15)}, "torch (32768 x 32768 is too large"),
    ],
    ids=str,
)
def test_the_choice(architecture, change, start):
    assert chosen(architecture, **change).startswith(start)


@pytest.mark.parametrize(
    ("module", "reason"),
    [(None, "which is not installed"), (SimpleNamespace(__version__="3.5.1"), "not 3.5.1")],
)
def test_a_missing_or_old_triton_is_the_reason(request, module, reason):
    triton_obstacle.cache_clear()
    request.addfinalizer(triton_obstacle.cache_clear)
    with mock.patch.dict(sys.modules, triton=module):
        assert re.match(rf"torch \(the portable kernels need Triton.*{reason}", chosen("sm_80"))


@needs_triton
@pytest.mark.parametrize(
    ("architecture", "settings", "tried"),
    [
        ("sm_100", {}, ["gemm"]),
        ("sm_100", {"capacity_factor": 2}, []),
        ("sm_90a", {}, ["gemm_tile"]),
    ],
    ids=str,
)
def test_tune_holds_pytorchs_gemm_against_them(architecture, settings, tried):
    with (
        stubbed_driver(architecture) as stub,
        overlap.Runtime(device="cpu", **settings) as runtime,
        mock.patch.object(tuner, "has_grouped_gemm", return_value=True),
    ):
        experts = overlap.MoE(64, 32, 4, 2, runtime, dtype=torch.bfloat16).experts
        call = (torch.ones(3, 64).bfloat16(), torch.zeros(3, 2).long(), torch.ones(3, 2))
        experts(*call)
        assert [key for key, _ in tuner._ladders(runtime, pairs=False)] == tried
        runtime.configure(gemm="torch")
        stub.log.clear()
        experts(*call)
        assert str(experts.path) == "torch (gemm is set to torch)"
        assert [name for name, stream, _ in stub.log if stream and name != "record"] == ["count"]


# On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(16))
def test_as_accurate_as_pytorch_and_repeatable(seed, dtype):
    problem = Problem(seed, dtype)
    ours = problem.run("portable")
    problem.assert_as_accurate_as_pytorch(ours)
    for sms in (None, 1, 7):
        assert all(map(torch.equal, ours, problem.run("portable", sms)))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_so_they_are_for_other_forms_of_expert(form):
    for seed in range(4):
        problem = Problem(seed, torch.bfloat16, form=FORMS[form])
        assert_accurate(problem, problem.run("portable"), 1.5)
    problem.ids[0], problem.x[0] = 0, torch.nan
    assert problem.run("portable")[0][0].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "gpt-oss"])
def test_totals_frozen_weights_and_nans(form):
    problem = Problem(2, torch.bfloat16, form=EVERY_FORM[form], sizes=(700, 520, 264, 3, 2))

    def run(**options):
        return problem.run("portable", **options)

    assert_adds_to_totals(run(), run)
    assert_a_nan_stays_with_its_expert(problem, run)


@pytest.mark.gpu
def test_a_kernel_fills_only_its_streams_sms():
    device = torch.empty(0, device="cuda").device
    visited, plan = torch.zeros(1024, dtype=torch.uint8, device=device), Plan(device)
    tile = tiling_for(driver.architecture(device)).tile
    source = gemm_source("UpGrad", torch.bfloat16, Form(), tile)
    plan.launch_triton(source, replace(Stream.current(device), visited=visited), blocks=5, m=8, n=8)
    plan.run(None)
    assert 1 <= visited.sum() <= 5


@pytest.mark.gpu
def test_a_graph_replays_them_for_other_picks():
    runtime = shared_runtime(kernels="portable", capacity_factor=2)
    layer = overlap.MoE(264, 136, 8, 2, runtime, dtype=torch.bfloat16)
    x = torch.randn(3000, 264, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step():
        y = layer(x)
        return [y.detach(), *torch.autograd.grad(y, [x, *layer.experts.parameters()], y.detach())]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    x.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))
    assert layer.experts.path.name == "portable"
