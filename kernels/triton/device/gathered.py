# mypy: allow-untyped-defs
"""The three products of a query's heads with the rows of a bank that its slots name: see slots.py.

Per-token arrays are contiguous [batch, queries, heads, stride]. Those of a band are [batch, band_rows, heads, slots],
and hold values only as far as each query's count. A bank's rows are zero up to a whole number of tiles.
"""

import triton
import triton.language as tl

from .dsa import in_batch
from .numerics import dot, wide_dot
from .tiles import kernel, load_tile, offset, store_tile


@triton.jit
def in_rows(base, row, rows, stride):
    """Where one of this batch row's `rows` begins."""
    return base + (offset(tl.program_id(1), rows) + row) * stride


@triton.jit
def _keys(bank, stride, rows, column, WIDTH: tl.constexpr):
    return bank + column + rows.to(tl.int64)[:, None] * stride + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _add_dots(total, left, stride, head, heads, width, bank, bank_width, rows, WIDTH: tl.constexpr):
    for column in range(0, width, WIDTH):
        tile = load_tile(left, stride, head, heads, column, width, total.shape[0], WIDTH)
        total = dot(tile, tl.trans(tl.load(_keys(bank, bank_width, rows, column, WIDTH))), total)
    return total


@kernel
def dots(
    result, left, bank, rope, rope_bank, rows, counts, queries, band, band_rows, bank_rows, slots,
    heads, stride, width, bank_width, rope_width, rope_bank_width,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr,
):  # fmt: skip
    """result = left·keysᵀ, and the same of the ropes."""
    tiles = tl.cdiv(heads, HEADS)
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, head = task // tiles, task % tiles * HEADS
        for j in range(0, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
            chosen = tl.load(in_rows(rows, t, band_rows, slots) + j + tl.arange(0, SLOTS))
            total = _add_dots(
                tl.zeros((HEADS, SLOTS), tl.float32), in_rows(left, band + t, queries, heads * stride), stride,
                head, heads, width, in_batch(bank, bank_rows, bank_width), bank_width, chosen, WIDTH,
            )  # fmt: skip
            if rope is not None:
                total = _add_dots(
                    total, in_rows(rope, band + t, queries, heads * rope_width), rope_width,
                    head, heads, rope_width, in_batch(rope_bank, bank_rows, rope_bank_width), rope_bank_width,
                    chosen, ROPE_WIDTH,
                )  # fmt: skip
            store_tile(in_rows(result, t, band_rows, offset(heads, slots)), slots, head, heads, j, slots, total)


@kernel
def weigh(
    result, weights, bank, rows, counts, queries, band, band_rows, bank_rows, slots, heads, stride, width, bank_width,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """result = weights·keys."""
    bank, columns = in_batch(bank, bank_rows, bank_width), tl.cdiv(width, WIDTH)
    tiles = tl.cdiv(heads, HEADS) * columns
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, head, column = task // tiles, task % tiles // columns * HEADS, task % columns * WIDTH
        own, total = in_rows(weights, t, band_rows, offset(heads, slots)), tl.zeros((HEADS, WIDTH), tl.float32)
        for j in range(0, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
            chosen = tl.load(in_rows(rows, t, band_rows, slots) + j + tl.arange(0, SLOTS))
            keys = tl.load(_keys(bank, bank_width, chosen, column, WIDTH))
            total = wide_dot(load_tile(own, slots, head, heads, j, slots, HEADS, SLOTS), keys, total)
        store_tile(in_rows(result, band + t, queries, heads * stride), stride, head, heads, column, width, total)


@triton.jit
def _add_outer(total, weights, slots, j, factors, stride, heads, column, width, HEADS: tl.constexpr):
    for head in range(0, heads, HEADS):
        left = tl.trans(load_tile(weights, slots, head, heads, j, slots, HEADS, total.shape[0]))
        total = wide_dot(left, load_tile(factors, stride, head, heads, column, width, HEADS, total.shape[1]), total)
    return total


@kernel
def scatter(
    bank, terms, weights, factors, more_weights, more_factors, rows, counts, queries, band, band_rows, bank_rows, slots,
    heads, more_stride, width, bank_width, first_column, tiles,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Adds `tiles` of weightsᵀ·factors, and of a second such product, into the slots' rows of a wide bank.

    Given `terms` [batch, band_rows, slots, WIDTH], it leaves its one tile there instead, for `add_terms`.
    """
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, column = task // tiles, first_column + task % tiles * WIDTH
        for j in range(0, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
            total = _add_outer(
                tl.zeros((SLOTS, WIDTH), tl.float32), in_rows(weights, t, band_rows, offset(heads, slots)), slots, j,
                in_rows(factors, band + t, queries, heads * width), width, heads, column, width, HEADS,
            )  # fmt: skip
            if more_weights is not None:
                total = _add_outer(
                    total, in_rows(more_weights, t, band_rows, offset(heads, slots)), slots, j,
                    in_rows(more_factors, band + t, queries, heads * more_stride), more_stride,
                    heads, column, width, HEADS,
                )  # fmt: skip
            if terms is None:
                _add_rows(
                    in_batch(bank, bank_rows, bank_width),
                    bank_width,
                    in_rows(rows, t, band_rows, slots) + j,
                    column,
                    total,
                )
            else:
                store_tile(in_rows(terms, t, band_rows, offset(slots, WIDTH)), WIDTH, j, slots, 0, WIDTH, total)


@triton.jit
def _add_rows(bank, bank_width, rows, column, tile):
    chosen = tl.load(rows + tl.arange(0, tile.shape[0]))
    tl.atomic_add(_keys(bank, bank_width, chosen, column, tile.shape[1]), tile, sem="relaxed")


@kernel
def add_terms(
    bank, terms, rows, counts, queries, band, band_rows, bank_rows, slots, bank_width, column,
    SLOTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    bank = in_batch(bank, bank_rows, bank_width)
    for t in range(tl.program_id(0), band_rows, tl.num_programs(0)):
        for j in range(0, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
            tile = load_tile(
                in_rows(terms, t, band_rows, offset(slots, WIDTH)), WIDTH, j, slots, 0, WIDTH, SLOTS, WIDTH
            )
            _add_rows(bank, bank_width, in_rows(rows, t, band_rows, slots) + j, column, tile)
