# mypy: allow-untyped-defs
"""Arithmetic that several families share."""

import triton
import triton.language as tl


@triton.jit
def dot(left, right, total):
    """total + left · right. Products of 16-bit floats are exact in float32, and float32 is never cut to TF32."""
    if left.dtype != right.dtype:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def sigmoid(z):
    """σ(z) and its slope, both accurate in both tails."""
    e = tl.exp(-tl.abs(z))
    upper = 1 / (1 + e)
    return tl.where(z < 0, e * upper, upper), e * upper * upper
