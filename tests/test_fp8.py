"""The FP8 format, and its kernel against its reference."""

import pytest
import torch

from overlap import experts, fp8
from overlap.cuda import driver


def awkward_rows(hidden, dtype):
    """Every bit pattern of the dtype, mixed and in order, after rows that are special."""
    random = torch.Generator().manual_seed(0)
    special = torch.randn(7, hidden, generator=random).to(dtype)
    special[0], special[1, -1], special[2, 0], special[3, 1] = 0, 3e4, torch.inf, torch.nan
    special[4], special[5] = torch.finfo(dtype).max, -torch.finfo(dtype).smallest_normal / 4
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    every = torch.cat([every, every[torch.randperm(2**16, generator=random)].nan_to_num()])
    return torch.cat([special, every[: len(every) // hidden * hidden].view(-1, hidden)])


@pytest.mark.parametrize(
    ("largest", "scale"), [(448, 1), (449, 2), (224, 0.5), (1, 2**-8), (0, 2**-126)]
)
def test_the_scale_is_the_smallest_power_of_two_that_fits(largest, scale):
    values, exponents = fp8.quantize(torch.tensor([[0.0, -largest]]))
    assert 2.0 ** (int(exponents) - 127) == scale
    assert values.float().abs().max() <= 448


def test_the_bytes_of_a_packed_row():
    row = torch.zeros(1, 130)
    row[0, :3], row[0, 128:] = torch.tensor([448, 17, -19]), torch.tensor([1, 2**-17])
    packed = fp8.pack(row).view(torch.uint8)[0].tolist()
    # 17 and 19 are ties, which go to the even 16 and 20.
    assert packed == [0x7E, 0x58, 0xDA, *[0] * 125, 0x78, 0x01, 127, 119, *[0] * 28]
    assert fp8.packed_width(7168) == 7296


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("hidden", [7, 128, 328])
def test_every_number_keeps_four_bits_or_is_tiny_for_its_tile(hidden, dtype):
    rows = awkward_rows(hidden, dtype)
    back = fp8.unpack(fp8.pack(rows), hidden, dtype)
    for tile, got in zip(rows.double().split(128, 1), back.double().split(128, 1), strict=True):
        finite = tile.isfinite().all(1)
        assert got[~finite].isnan().all()
        tile, got = tile[finite], got[finite]
        floor = (tile.abs().amax(1, keepdim=True) / 224).clamp(min=2**-126) * 2**-10
        assert ((got - tile).abs() <= torch.maximum(tile.abs() / 16, floor)).all()


def test_an_outlier_or_a_nan_stays_in_its_tile():
    rows = torch.full((2, 256), 1e-3)
    rows[0, 0], rows[1, 255] = 1e9, torch.nan
    back = fp8.rounded(rows)
    assert (back[0, 1:128] == 0).all() and back[1, 128:].isnan().all()
    assert (back[0, 128:] == 2**-10).all() and (back[1, :128] == 2**-10).all()


def test_weights_have_a_scale_for_each_block():
    sizes = torch.tensor([[1.0, 2.0**20], [2.0**-20, 4.0]])
    matrix = sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :130]
    quantized = fp8.quantize(matrix, fp8.TILE)
    assert quantized.exponents.tolist() == [[119, 139], [99, 121]]
    assert torch.equal(fp8.expand(quantized, torch.float32, fp8.TILE), matrix)


def test_no_rows():
    assert fp8.unpack(fp8.pack(torch.zeros(0, 200)), 200, torch.float32).shape == (0, 200)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("hidden", "copies"), [(8, 1), (128, 1), (328, 1), (7168, 200)])
def test_the_kernel_gives_the_references_bits(hidden, copies, dtype):
    rows = awkward_rows(hidden, dtype)
    want = fp8.pack(rows)
    want_back = fp8.unpack(want, hidden, dtype).repeat(copies, 1)
    rows, want = rows.cuda().repeat(copies, 1), want.repeat(copies, 1)
    packed, back = torch.full_like(want, 77, device=rows.device), torch.full_like(rows, 77)
    with driver.context(rows.device):
        experts.convert(rows, packed)
        experts.convert(packed, back)
    assert torch.equal(packed.cpu(), want)
    torch.testing.assert_close(back.cpu(), want_back, rtol=0, atol=0, equal_nan=True)
