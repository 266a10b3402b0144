# mypy: allow-untyped-defs
"""The softmax and the divergence over a query's slots, a tile at a time. The fused and the staged kernels share them.

A running softmax is a maximum `top`, and a `total` of exponentials relative to it. An empty slot's logit is -inf.
"""

import triton
import triton.language as tl

from .numerics import INFINITY


@triton.jit
def shift_of(top):
    """What to subtract before exp. Where every logit is -inf, that would give NaN."""
    return tl.where(top == -INFINITY, 0.0, top)


@triton.jit
def softmax_step(top, logits, AXIS: tl.constexpr):
    """The new maximum, the tile's exponentials, and the factor that brings earlier sums to that maximum."""
    new_top = tl.maximum(top, tl.max(logits, AXIS))
    shift = shift_of(new_top)
    return new_top, tl.exp(logits - tl.expand_dims(shift, AXIS)), tl.exp(top - shift)


@triton.jit
def add_logits(top, total, logits):
    """One more logit for each lane's running softmax."""
    new_top = tl.maximum(top, logits)
    return new_top, total * tl.exp(top - shift_of(new_top)) + tl.exp(logits - shift_of(new_top))


@triton.jit
def over_lanes(top, total):
    """The maximum and the logarithm of the sum of all lanes, each in a vector of one."""
    peak = tl.max(top[None, :], 1)
    return peak, tl.log(tl.sum((total * tl.exp(top - peak))[None, :], 1))


@triton.jit
def reported_maximum(top, total):
    """A maximum passes over NaN, and a sum does not."""
    return tl.where(total == total, top, total)


@triton.jit
def inverse_of(total):
    """A query with no key has a sum of zero, and no probabilities."""
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def divergence_terms(log_p, log_y, live):
    """Each slot's term of KL(p ‖ y), and the gradient of its score."""
    p = tl.exp(log_p)
    terms = p * (tl.where(p == 0, 0.0, log_p) - log_y)
    return tl.where(live, terms, 0.0), tl.where(live, tl.exp(log_y) - p, 0.0)


@triton.jit
def weighted(values, weight):
    """A query with no key has zeros, and its weight may be NaN."""
    return tl.where(values == 0, 0.0, values * weight)
