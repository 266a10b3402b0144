"""Decoding, held to torch's own 8-bit floats and to FP4's table. The catalogue's records cover the products."""

import pytest
import torch

from hmops import primitives
from hmops.kernels.cann import decoding
from hmops.ops.grouped_matmul.cases import packed_experts

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BYTES = torch.arange(256, dtype=torch.uint8)
# The C++ kernels decode into registers for a few rows, and into the cache for more.
each_height = pytest.mark.parametrize("rows", [1, 13])


def assert_decodes(on, dtype, rows, weight, expected):
    """`expected` is [N, K]. Rows of the identity pick its numbers out, through the product and through its transpose.

    A NaN or an infinity times the identity's zeros is NaN, so then the whole of its row or column must be.
    """
    codes, scales, *form = weight
    for op, matrix, bias in [
        (primitives.grouped_matmul_packed, expected.mT, [None]),
        (primitives.grouped_matmul_packed_transposed, expected, []),
    ]:
        x = torch.eye(len(matrix), dtype=dtype)
        sizes = torch.tensor([len(part) for part in x.split(len(x) if on.target.slow else rows)])
        copies = [bits.expand(len(sizes), -1, -1) for bits in (codes, scales)]
        found = on.forward(op, x, *copies, *form, *bias, sizes, 1)
        wanted = (x.double()[:, :, None] * matrix.double()).sum(1).to(dtype)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@each_height
def test_every_fp8_code(on, dtype, rows):
    codes = torch.zeros(16, 32, dtype=torch.uint8)
    codes[:8] = BYTES.view(8, 32).masked_fill(BYTES.view(8, 32) % 128 == 127, 0)
    scales = torch.full((1, 1), 0.25).view(torch.int32)
    assert_decodes(on, dtype, rows, (codes, scales, "e4m3", (128, 128)), codes.view(torch.float8_e4m3fn).float() / 4)
    codes[8, 3], codes[9, 20] = 0x7F, 0xFF
    assert_decodes(on, dtype, rows, (codes, scales, "e4m3", (128, 128)), codes.view(torch.float8_e4m3fn).float() / 4)


@each_height
def test_every_pair_of_fp4_codes(on, dtype, rows):
    codes, scales = BYTES.repeat(2).view(16, 32), (119 + BYTES[:32] % 16).view(16, 2)
    values = E2M1[torch.stack([codes % 16, codes // 16], -1).flatten(1).long()]
    expected = values * scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    assert_decodes(on, dtype, rows, (codes, scales, "e2m1", (1, 32)), expected)


@each_height
@pytest.mark.parametrize(("code_format", "one", "width"), [("e4m3", 0x38, 32), ("e2m1", 0x02, 16)])
def test_every_e8m0_scale(on, rows, code_format, one, width):
    """Row n has a one in its first column, and scale n. bfloat16 holds them all."""
    codes = torch.zeros(1, 256, width, dtype=torch.uint8)
    codes[..., 0] = one
    x = torch.eye(1, 32, dtype=torch.bfloat16 if torch.bfloat16 in on.target.dtypes else on.dtype).repeat(rows, 1)
    weight = codes, BYTES.view(1, 256, 1), code_format, (1, 32)
    y = on.forward(primitives.grouped_matmul_packed, x, *weight, None, torch.tensor([rows]), 0)
    expected = BYTES.view(torch.float8_e8m0fnu).to(x.dtype).expand(rows, -1)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [(32, 32), (16, 128), (1, 32)], ids=str)
def test_short_last_blocks_across_tiles_and_slabs(on, block, monkeypatch):
    monkeypatch.setattr(decoding, "_SLAB_COLUMNS", 64)
    monkeypatch.setattr(decoding, "_DECODED_AT_ONCE", 2 * 64 * 160)
    record = packed_experts("", 3, 160, 133, block, bias=True, e8m0=block[1] == 32)
    on.check(record.call, *record.args(on.dtype))
