# mypy: allow-untyped-defs
"""Arithmetic that several families share."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
TRACE = tl.constexpr(2.0**-32)  # far below float32's last bit


@triton.jit
def dot(left, right, total):
    """total + left · right. Products of 16-bit floats are exact in float32, and float32 is never cut to TF32."""
    if left.dtype != right.dtype:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _leading(x):
    """The first 8 bits. Rounding would make the largest floats infinite."""
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def bfloat16_terms(x):
    """Three bfloat16s that add up to the float32 x, whose products the matrix units work out at their full rate.

    They all have x's sign, and a trace of x stands in for a zero. Times infinity they then give what x does, not NaN.
    """
    high = _leading(x)
    middle = _leading(x - high)
    low, trace = x - high - middle, x * TRACE
    middle, low = tl.where(tl.abs(middle) > 0, middle, trace), tl.where(tl.abs(low) > 0, low, trace)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), low.to(tl.bfloat16)


@triton.jit
def wide_dot(wide, right, total):
    """`dot` of a float32 tile that was worked out on the chip."""
    if right.dtype == tl.bfloat16:
        high, middle, low = bfloat16_terms(wide)
        total = dot(high, right, dot(middle, right, dot(low, right, total)))
    else:
        total = dot(wide, right, total)
    return total


@triton.jit
def wide_dot_by_columns(wide, right, total):
    """`wide_dot` beside bfloat16, worked out transposed: for wgmma, if `total` has too few rows but columns enough."""
    high, middle, low = bfloat16_terms(tl.trans(wide))
    left = tl.trans(right)
    return tl.trans(dot(left, high, dot(left, middle, dot(left, low, tl.trans(total)))))


@triton.jit
def relu(x):
    """It keeps NaN. Huawei's compiler and its own lowering for the CPU disagree on whether a maximum does."""
    return tl.where(x < 0, 0.0, x)


@triton.jit
def sigmoid(z):
    """σ(z) and its slope, both accurate in both tails."""
    e = tl.exp(-tl.abs(z))
    upper = 1 / (1 + e)
    return tl.where(z < 0, e * upper, upper), e * upper * upper
