"""A kernel that the check must refuse."""

import triton
import triton.language as tl


@triton.jit
def gather(target, source, indices, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    tl.store(target + i, tl.load(source + tl.load(indices + i)))
