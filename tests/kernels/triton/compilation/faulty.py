"""Kernels that the check must refuse, and their harmless twins."""

import triton
import triton.language as tl


@triton.jit
def gather(target, source, indices, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    tl.store(target + i, tl.load(source + tl.load(indices + i)))


@triton.jit
def scatter(target, source, indices, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    tl.store(target + tl.load(indices + i), tl.load(source + i))


@triton.jit
def gather_rows(target, source, indices, COUNT: tl.constexpr, TRANSPOSED: tl.constexpr):
    i = tl.arange(0, COUNT)
    rows = tl.load(indices + i).to(tl.int64)
    if TRANSPOSED:
        tile = tl.trans(tl.load(source + rows[None, :] * COUNT + i[:, None]))
    else:
        tile = tl.load(source + rows[:, None] * COUNT + i[None, :])
    tl.store(target + i[:, None] * COUNT + i[None, :], tile)


@triton.jit
def two_products(target, source, COUNT: tl.constexpr, SECOND: tl.constexpr):
    """The first is always in bfloat16, so the binary has tensor-core instructions even if the second does not."""
    square = tl.arange(0, COUNT)[:, None] * COUNT + tl.arange(0, COUNT)[None, :]
    a, b = tl.load(source + square), tl.load(source + COUNT * COUNT + square)
    first = tl.dot(a, b)
    if SECOND == "wide":
        second = tl.dot(first, b.to(tl.float32), input_precision="ieee")
    else:
        second = tl.dot(first.to(tl.bfloat16), b)
    tl.store(target + square, second)


@triton.jit
def add_rows(target, source, indices, COUNT: tl.constexpr, MULTIPLIES: tl.constexpr):
    i = tl.arange(0, COUNT)
    tile = tl.load(source + i[:, None] * COUNT + i[None, :])
    if MULTIPLIES:
        tile = 2 * tl.dot(tile, tile, input_precision="ieee")
    tl.atomic_add(target + tl.load(indices + i).to(tl.int64)[:, None] * COUNT + i[None, :], tile, sem="relaxed")
