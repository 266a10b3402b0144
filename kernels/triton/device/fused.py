# mypy: allow-untyped-defs
"""What the fused kernels share. They are for CUDA, and keep their logits on the chip.

The grid's second axis is the batch. Per-token arrays are contiguous [batch, queries, N, ...], and keys [batch, rows,
D]. N, D and ROPE are the real sizes, and HEADS, WIDTH and ROPE_WIDTH those of the tiles.

Two hints keep their loops fast. Unless it may assume that a loop runs, ptxas waits after every wgmma. And what Triton
would hoist out of a loop takes so many registers that they spill.
"""

import triton
import triton.language as tl

from .numerics import dot
from .slots import in_rows, wanted_entries
from .tiles import offset


@triton.jit
def rows_at(base, rows, real, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """The pointers and the mask of a tile that has the first COLUMNS of those `rows` that are `real`."""
    columns, mask = tl.arange(0, WIDTH)[None, :], real[:, None]
    if COLUMNS < WIDTH:
        mask = mask & (columns < COLUMNS)
    return base + rows[:, None] * STRIDE + columns, mask


@triton.jit
def load_rows(base, rows, real, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = rows_at(base, rows, real, STRIDE, COLUMNS, WIDTH)
    return tl.load(pointers, mask, 0)


@triton.jit
def store_rows(base, rows, real, values, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, mask = rows_at(base, rows, real, STRIDE, COLUMNS, values.shape[1])
    tl.store(pointers, values, mask)


@triton.jit
def add_slot_terms(target, rows, live, terms, slot, STRIDE: tl.constexpr, IN_ORDER: tl.constexpr):
    """Adds a tile of one query's terms to the `rows` of its keys. IN_ORDER, it leaves them at their slots instead."""
    if IN_ORDER:
        store_rows(target + offset(slot, STRIDE), tl.arange(0, terms.shape[0]), live, terms, STRIDE, STRIDE)
    else:
        pointers, mask = rows_at(target, rows, live, STRIDE, STRIDE, terms.shape[1])
        tl.atomic_add(pointers, terms, mask, sem="relaxed")


@triton.jit
def entry_rows_of(indices, t, queries, top_k, first_entry, seen, slot, SLOTS: tl.constexpr):
    """The rows that a tile of a query's slots names, and which of them it sees."""
    wanted = wanted_entries(indices, t, queries, top_k, slot, SLOTS)
    return first_entry.to(tl.int64) + wanted, (wanted >= 0) & (wanted < seen)


@triton.jit
def real_heads(heads, first, N: tl.constexpr, HEADS: tl.constexpr):
    """Which of a tile's `heads` exist. They count from the row `first` of all queries' heads."""
    return tl.full(heads.shape, True, tl.int1) if N % HEADS == 0 else heads < N - first % N


@triton.jit
def head_tile(task, queries, N: tl.constexpr, HEADS: tl.constexpr):
    """Of a query's tile of heads: the query, the first head's row among all, the heads from it on, and which exist."""
    TILES: tl.constexpr = (N + HEADS - 1) // HEADS
    t, head, h = task // TILES, task % TILES * HEADS, tl.arange(0, HEADS)
    return t, in_rows(head, t, queries, N), h, real_heads(h, head, N, HEADS)


@triton.jit
def unchained(tile, factor, always):
    """tile·factor, behind a branch that is `always` taken.

    Where Triton sees one product feed another it lays all warps along the rows. With 64 rows, both warpgroups then
    work out the same tile, and spill.
    """
    if always:
        tile *= factor
    return tile


@triton.jit
def afresh(values, count):
    """`values`, unknown to the compiler, for any `count` of 0 or more.

    Addresses are then worked out where they are used, and not kept in registers throughout a loop.
    """
    return values + tl.minimum(count, 0)


@triton.jit
def logits_of(left, right, left_rope, right_rope, scale, always):
    """scale·(left·rightᵀ + left_rope·right_ropeᵀ). The ropes may be None."""
    dots = unchained(dot(left, tl.trans(right), None), scale, always)
    if left_rope is not None:
        dots += unchained(dot(left_rope, tl.trans(right_rope), None), scale, always)
    return dots
