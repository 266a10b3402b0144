"""bfloat16 in the interpreter: right in our own launches, and in anyone's under the checks."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from tests.kernels.triton.targets import INTERPRETER

if INTERPRETER.skip:
    pytest.skip(INTERPRETER.skip, allow_module_level=True)

import triton
import triton.language as tl

import hmops
from hmops.kernels.triton import launch
from hmops.kernels.triton.device import grouped_matmul, numerics
from hmops.testing import check_backends, compare_backends


@triton.jit
def compute(left, right, wide, out, SIDE: tl.constexpr):
    at, size = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :], SIDE * SIDE
    a, b = tl.load(left + at), tl.load(right + at)
    tl.store(out + at, tl.load(wide + at).to(tl.bfloat16))
    tl.store(out + size + at, a * b + a)
    tl.store(out + 2 * size + at, tl.where(a < b, -a, tl.abs(b)))
    tl.store(out + 3 * size + at, tl.sum(a, 1).to(tl.bfloat16)[:, None])  # Triton 3.2 leaves it wide
    tl.store(out + 4 * size + at, tl.dot(a, b))


@triton.jit
def dot_with_a_narrow_total(left, right, total):
    return numerics.dot(left, right, total).to(left.dtype).to(tl.float32)


def test_mended_arithmetic_has_the_bits_of_torch():
    a, b = (torch.randint(-99, 99, (2, 16, 16)) / 8).bfloat16()  # their sums are exact in float32, in any order
    wide, out = torch.randn(16, 16), torch.empty(5, 16, 16)
    wide[0, :6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.inf, 1e-40, torch.nan])
    launch.launch(compute, (1,), a, b, wide, out, 16)
    rounded = wide.bfloat16(), a * b + a, torch.where(a < b, -a, b.abs()), a.sum(1, keepdim=True).expand(16, 16)
    expected = torch.stack([*rounded, a.float() @ b.float()])
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_a_fault_that_float32_hides_is_caught_in_bfloat16():
    def failed(dtype):
        x, weight = torch.randn(4, 4096, dtype=dtype), torch.randn(1, 4096, 16, dtype=dtype)
        groups = {"group_list": torch.tensor([4])}
        (comparison,) = compare_backends(hmops.grouped_matmul, (x, weight), groups, backends=["triton"], variants=False)
        assert comparison.exception is comparison.declined is None
        return comparison.failed

    with INTERPRETER.setup():
        assert not failed(torch.bfloat16)
        with mock.patch.object(grouped_matmul, "dot", dot_with_a_narrow_total):
            assert not failed(torch.float32)
            assert failed(torch.bfloat16)


@triton.jit
def add_to_total(terms, total, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.atomic_add(total + at % 2, tl.load(terms + at) * 0.5, mask=at < 5)


def test_atomic_additions_round_one_by_one():
    terms, total = torch.tensor([512, 3, 2, 5, 2, 9, 9, 9]).bfloat16(), torch.zeros(2).bfloat16()
    launch.launch(add_to_total, (1,), terms, total, 8)
    assert total.tolist() == [256, 4]  # 256 + 1 rounds back to 256


@triton.jit
def cube(x, y, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    wide = tl.load(x + at, mask=at < count).to(tl.float32)
    tl.store(y + at, (wide * wide * wide).to(y.dtype.element_ty), mask=at < count)


@pytest.mark.parametrize(("extra", "failure"), [(0, None), (1, "wrote 1 element past the end of output 0")])
def test_a_users_kernel_in_bfloat16(extra, failure):
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.double() ** 3

    op = hmops.define_op(f"test_interpreter::cube{extra}", forward, None, lambda x: x)
    op.register_kernel("planted")(lambda x, out: cube[(1,)](x, out.y, len(x) + extra, 64))
    with pytest.raises(AssertionError, match=failure) if failure else nullcontext():
        check_backends(op, [torch.randn(50).bfloat16()], backends=["planted"])
