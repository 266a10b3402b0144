"""Each decoder, through each method of the matrix product. tests/backends has the op's contract."""

import pytest
import torch

import hmops
from hmops.reference import packed as reference
from tests.kernels.cpu.products import isa, threads, whole_numbers  # noqa: F401

# Every height of a strip, and both sides of a thin task and of a whole one.
SIZES = torch.tensor([1, 2, 0, 3, 4, 5, 6, 7, 12, 13, 193])


def exact_weight(code_format, outputs, inputs, block, scale_dtype):
    """Its sums of products with whole numbers are exact in float32, in any order."""
    if code_format == "e2m1":
        codes = torch.randint(256, (len(SIZES), outputs, inputs // 2), dtype=torch.uint8)
    else:
        codes = whole_numbers(len(SIZES), outputs, inputs).to(torch.float8_e4m3fn)
    scales = torch.randint(-2, 3, (len(SIZES), -(-outputs // block[0]), -(-inputs // block[1]))).exp2()
    return hmops.PackedWeight(codes, scales.to(scale_dtype), block)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "form",
    [
        ("e4m3", 531, 160, (128, 128), torch.float32),
        ("e4m3", 37, 1056, (5, 96), torch.float8_e8m0fnu),
        ("e4m3", 19, 270, (32, 32), torch.float32),
        ("e4m3", 7, 33, (2, 3), torch.float8_e8m0fnu),
        ("e2m1", 37, 1056, (1, 32), torch.float8_e8m0fnu),
        ("e2m1", 531, 32, (1, 32), torch.float32),
    ],
    ids=lambda form: "-".join(map(str, form[:3])),
)
def test_both_products_are_exact(dtype, form):
    weight, rows = exact_weight(*form), int(SIZES.sum()) + 3
    x, d_y = whole_numbers(rows, form[2], dtype=dtype).requires_grad_(), whole_numbers(rows, form[1], dtype=dtype)
    bias = whole_numbers(len(SIZES), form[1]) / 4
    with threads(3):
        y = hmops.grouped_matmul(x, weight, bias, SIZES, 0, 1)
        (d_x,) = torch.autograd.grad(y, x, d_y)
    assert torch.equal(y, reference.grouped_matmul_packed(x, *weight.bits(), bias, SIZES, 1).to(dtype))
    assert torch.equal(d_x, reference.grouped_matmul_packed_transposed(d_y, *weight.bits(), SIZES, 1).to(dtype))
