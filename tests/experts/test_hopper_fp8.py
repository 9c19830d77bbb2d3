"""The FP8 kernels against their references: the quantisers bit for bit."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from overlap import fp8
from overlap.cuda import Stream, at_once
from overlap.experiments import reference
from overlap.experts import Shape
from overlap.experts.fused.kernels import Sorted
from overlap.experts.hopper import passes_fp8, quantizers
from overlap.experts.hopper.quantizers import Fp8Weights, Operand
from tests.cases import Case, matches
from tests.experts.problems import NAMES, Problem
from tests.test_fp8 import awkward_rows

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
#: Of three experts in two chunks.
COUNTS = [[130, 0, 77], [1, 256, 20]]
PICKS, SLOTS = 484, 11


@pytest.fixture
def stream():
    return Stream.of_caller(torch.device("cuda", torch.cuda.current_device()))


def shape_of(dtype, counts):
    return Shape(dtype, len(counts[0]), 0, 0, 1, 0, len(counts), 1, True, PICKS)


def same_bytes(got, want):
    return torch.equal(got.cpu().view(torch.uint8), want.contiguous().view(torch.uint8))


def sorted_picks(counts, row_of):
    ends = torch.tensor([[0, *chunk] for chunk in counts]).flatten().cumsum(0)
    offsets = F.pad(ends, (0, 1)).int().cuda()
    return Sorted(offsets, row_of.int().cuda(), torch.ones(len(row_of)).cuda(), None)


def assert_slots_hold(operand, picks):
    first = 0
    for group, count in enumerate(count for chunk in COUNTS for count in (*chunk, 0)):
        for start in range(first, first + count, 128):
            slot, rows = start // 128 + group, picks[start : min(start + 128, first + count)]
            want = fp8.quantize(F.pad(rows.T, (0, 128 - len(rows))))
            assert same_bytes(operand.values[slot], want.values)
            assert same_bytes(operand.scales[slot, :, :128].flatten(), want.exponents[:, 0])
        first += count


def assert_packed(packed, rows):
    used = rows.shape[1] + rows.shape[1] // 128
    assert same_bytes(packed[: len(rows), :used].contiguous(), fp8.pack(rows)[:, :used])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_weights(dtype):
    torch.manual_seed(0)
    gate_up = torch.randn(2, 256, 640) * torch.logspace(-3, 3, 640)
    gate_up[0, :128, :128], gate_up[0, 3, 200], gate_up[1, 130, 0] = 0, torch.inf, torch.nan
    gate_up[1, 5, 130], gate_up[1, 5, 300] = 448 * 16, 448.001 * 16
    matrices = gate_up.to(dtype), torch.randn(2, 640, 128).to(dtype)
    got = Fp8Weights.of(quantizers.quantize_weights(*(stack.cuda() for stack in matrices)))
    for operand, stack in zip(got, (form for m in matrices for form in (m, m.mT)), strict=True):
        for values, exponents, matrix in zip(*operand, stack, strict=True):
            want = fp8.quantize(matrix, 128)
            assert same_bytes(values, want.values)
            assert torch.equal(exponents[:, : want.exponents.shape[1]].cpu(), want.exponents)


def test_rows_that_have_arrived_are_transposed(stream):
    packed = fp8.pack(awkward_rows(640, torch.bfloat16))
    row_of = torch.arange(PICKS) * 5 % len(packed)
    own, received = (part.cuda() for part in packed.tensor_split([7]))
    slots, picks = Operand.of_slots(own, SLOTS, 640), sorted_picks(COUNTS, row_of)
    with at_once(stream.device) as plan:
        quantizers.quantize_picks(
            plan, stream, shape_of(torch.bfloat16, COUNTS), "Arrived", picks, None, channels=640,
            arrived=(own, received), tokens=7, row_bytes=packed.shape[1], transposed=slots,
        )  # fmt: skip
    finite_or_nan = fp8.unpack(packed, 640, torch.float32)
    finite_or_nan[finite_or_nan.abs() == torch.finfo(torch.float32).max] = torch.inf
    assert_slots_hold(slots, finite_or_nan[row_of])


@HALVES
def test_the_activation_and_its_gradients(stream, dtype):
    """With the gate wide open its sigmoid is exactly one, so that nothing is approximate."""
    torch.manual_seed(0)
    up, grad = (torch.randn(2, PICKS, 256) * torch.logspace(-2, 1, PICKS)[:, None]).to(dtype)
    up[1], up[140, 3], up[300, 200], grad[208, 7] = 0, torch.inf, 900, torch.nan
    preactivation = torch.cat([torch.full_like(up, 32), up], 1).cuda()
    activation, gate_grad = 32 * up, torch.cat([grad * up, 32 * grad], 1)
    picks, dots = sorted_picks(COUNTS, torch.arange(PICKS)), torch.empty(PICKS, 2).cuda()
    wide, narrow = (Operand.of_slots(preactivation, SLOTS, channels) for channels in (512, 256))
    rows = [fp8.empty_packed(preactivation, PICKS, channels) for channels in (256, 512)]
    on_gpu = grad.cuda()
    with at_once(stream.device) as plan:
        add = partial(
            quantizers.quantize_picks, plan, stream, shape_of(dtype, COUNTS),
            picks=picks, source=preactivation, channels=256,
        )  # fmt: skip
        for chunk in range(len(COUNTS)):
            add("Activation", chunk=chunk, packed=rows[0], row_bytes=rows[0].shape[1])
            add(
                "GateGrad", chunk=chunk, grad=on_gpu, packed=rows[1], row_bytes=rows[1].shape[1],
                dots=dots, transposed=wide, activation=narrow,
            )  # fmt: skip
    assert_packed(rows[0], activation)
    assert_packed(rows[1], gate_grad)
    assert_slots_hold(wide, gate_grad)
    assert_slots_hold(narrow, activation)
    want = (grad.float() * activation.float()).view(PICKS, 2, 128).sum(2)
    torch.testing.assert_close(dots.cpu(), want, rtol=1e-3, atol=0.1, equal_nan=True)


def test_a_long_sum_with_wild_scales_is_as_good_as_its_output(stream):
    """Only the tensor cores' 14 bits for all 7168 terms would be off by a hundredth or more."""
    torch.manual_seed(0)
    sizes = 2.0 ** torch.randint(-3, 4, (300, 56, 1))
    x = (torch.rand(300, 56, 128) * sizes).flatten(1) * torch.logspace(-20, 20, 300)[:, None]
    x[7], x[9, 200] = 0, torch.nan
    matrix = torch.rand(1, 384, 7168) * torch.logspace(-2, 2, 384)[:, None]
    weights = Fp8Weights.of(quantizers.quantize_weights(matrix.cuda(), matrix.cuda())).gate_up
    out = torch.empty(300, 384, dtype=torch.bfloat16, device="cuda")
    picks, packed = sorted_picks([[300]], torch.arange(300)), fp8.pack(x).cuda()
    with at_once(stream.device) as plan:
        rows, shape = passes_fp8.packed_in_order(packed, 300, 7168), shape_of(out.dtype, [[300]])
        passes_fp8.times(
            plan, stream, shape, picks, 0, rows, weights, 384, 7168, out=out, count=len(out)
        )
    exact = fp8.expand(fp8.quantize(matrix[0], 128), torch.float32, 128).double()
    want = fp8.rounded(x).double() @ exact.T
    torch.testing.assert_close(out.cpu().double(), want, rtol=6e-3, atol=0, equal_nan=True)


def test_weight_gradients_whose_scales_jump_between_slots():
    problem = Problem(3, torch.bfloat16, fp8=True)
    problem.ids[:] = 0
    sizes = torch.tensor([1, 0, 1e-30, 1e9, 1e-9, 0, 1e8], device=problem.device)
    problem.grad *= sizes[torch.arange(len(problem.grad)) * 7 // len(problem.grad), None]
    assert problem.ids.numel() > 14 * 128
    for got, want in zip(problem.run("auto")[3:], problem.run("torch")[3:], strict=True):
        assert reference.worst_row(got[0], want[0]) < 0.05


@HALVES
@pytest.mark.parametrize("seed", range(12))
def test_both_passes_match_the_reference_and_are_repeatable(seed, dtype):
    problem = Problem(seed, dtype, fp8=True)
    ours, in_torch, exact = problem.run("auto"), problem.run("torch"), problem.exact()
    for name, got, other, want in zip(NAMES, ours, in_torch, exact, strict=True):
        assert (got - other).float().norm() <= 0.3 * (other - want).norm(), name
        assert reference.worst_row(got, other) <= reference.worst_row(other, want), name
    for sms in (None, 2, 7):
        assert all(map(torch.equal, ours, problem.run("auto", sms)))


@pytest.mark.parametrize("mirror", [None, 2])
@pytest.mark.parametrize("autocast", [False, True])
def test_through_the_layer(mirror, autocast):
    case = Case(tokens=(300,), hidden=256, intermediate=128, expert_dtype="fp8", autocast=autocast)
    matches({"device": "cuda", "mirror": mirror}, case)
