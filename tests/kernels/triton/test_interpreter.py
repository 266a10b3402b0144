"""bfloat16 in the interpreter: declined as it comes, and right once mended."""

from unittest import mock

import pytest
import torch

from tests.kernels.triton.targets import INTERPRETER, IS_MENDABLE

if INTERPRETER.skip or not IS_MENDABLE:
    pytest.skip("needs the interpreter of triton itself", allow_module_level=True)

import triton
import triton.language as tl

import hmops
from hmops.kernels.triton import launch
from hmops.kernels.triton.device import grouped_matmul, numerics
from hmops.testing import compare_backends
from tests.kernels.triton.interpreter import mended_interpreter


@triton.jit
def compute(left, right, wide, out, SIDE: tl.constexpr):
    at, size = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :], SIDE * SIDE
    a, b = tl.load(left + at), tl.load(right + at)
    tl.store(out + at, tl.load(wide + at).to(tl.bfloat16))
    tl.store(out + size + at, a * b + a)
    tl.store(out + 2 * size + at, tl.where(a < b, -a, tl.abs(b)))
    tl.store(out + 3 * size + at, tl.sum(a, 1)[:, None])
    tl.store(out + 4 * size + at, tl.dot(a, b))


@triton.jit
def dot_with_a_narrow_total(left, right, total):
    return numerics.dot(left, right, total).to(left.dtype).to(tl.float32)


def test_mended_arithmetic_has_the_bits_of_torch():
    a, b = (torch.randint(-99, 99, (2, 16, 16)) / 8).bfloat16()  # their sums are exact in float32, in any order
    wide, out = torch.randn(16, 16), torch.empty(5, 16, 16)
    wide[0, :6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.inf, 1e-40, torch.nan])
    with mended_interpreter():
        launch.launch(compute, (1,), a, b, wide, out, 16)
    rounded = wide.bfloat16(), a * b + a, torch.where(a < b, -a, b.abs()), a.sum(1, keepdim=True).expand(16, 16)
    expected = torch.stack([*rounded, a.float() @ b.float()])
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_a_fault_that_float32_hides_is_caught_in_bfloat16():
    def failed(dtype):
        x, weight = torch.randn(4, 4096, dtype=dtype), torch.randn(1, 4096, 16, dtype=dtype)
        groups = {"group_list": torch.tensor([4])}
        (comparison,) = compare_backends(hmops.grouped_matmul, (x, weight), groups, backends=["triton"])
        assert comparison.exception is comparison.declined is None
        return comparison.failed

    with mended_interpreter():
        assert not failed(torch.bfloat16)
        with mock.patch.object(grouped_matmul, "dot", dot_with_a_narrow_total):
            assert not failed(torch.float32)
            assert failed(torch.bfloat16)


def test_the_interpreter_declines_bfloat16_unless_mended():
    logits = torch.ones(2, 2, dtype=torch.bfloat16)
    with hmops.backend("triton"):
        with mended_interpreter():
            hmops.sinkhorn(logits)
        with pytest.raises(hmops.BackendError, match="no bfloat16 under TRITON_INTERPRET"):
            hmops.sinkhorn(logits)
