# mypy: allow-untyped-defs
"""The staged products of a query's heads with its keys: a run of the window's, and rows of a bank. See slots.py.

Per-token arrays are contiguous [batch, queries, heads, stride]. Those of a band are [batch, band_rows, heads, slots],
and hold values only for filled tiles of slots. A bank's rows are zero up to a whole number of tiles. Weights are in the
keys' dtype, or else wide, and then enter a product exactly. `visible` begins at the band's first query.

BY_COLUMNS, a sum is held transposed, which makes a product of few heads tall enough for wgmma.
"""

import triton
import triton.language as tl

from .dsa import in_batch
from .numerics import INFINITY, dot, wide_dot
from .slots import in_rows, load_visible, readers
from .tiles import kernel, load_tile, load_vector, offset, positions, store_tile


@triton.jit
def bank_tile(bank, stride, rows, column, WIDTH: tl.constexpr):
    return bank + column + rows.to(tl.int64)[:, None] * stride + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _turned(total, BY_COLUMNS: tl.constexpr):
    """Outside the loops, since triton 3.5 cannot pipeline one that transposes its sum."""
    return tl.trans(total) if BY_COLUMNS else total


@triton.jit
def _product(left, right, total, BY_COLUMNS: tl.constexpr):
    if BY_COLUMNS:
        total = dot(tl.trans(right), tl.trans(left), total)
    else:
        total = dot(left, right, total) if left.dtype == right.dtype else wide_dot(left, right, total)
    return total


@triton.jit
def _add_dots(
    total, left, stride, head, heads, width, bank, bank_width, rows,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BY_COLUMNS: tl.constexpr,
):  # fmt: skip
    for column in range(0, width, WIDTH):
        tile = load_tile(left, stride, head, heads, column, width, HEADS, WIDTH)
        total = _product(tile, tl.trans(tl.load(bank_tile(bank, bank_width, rows, column, WIDTH))), total, BY_COLUMNS)
    return total


@kernel
def dots(
    result, left, bank, rope, rope_bank, window_kv, rows, counts, visible, queries, band, band_rows, slots,
    window_slots, bank_rows, window_rows, heads, stride, width, bank_width, rope_width, rope_bank_width,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr, BY_COLUMNS: tl.constexpr,
):  # fmt: skip
    """result = left·keysᵀ, and the same of the ropes."""
    tiles = tl.cdiv(heads, HEADS)
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, head = task // tiles, task % tiles * HEADS
        own, query = (
            in_rows(result, t, band_rows, offset(heads, slots)),
            in_rows(left, band + t, queries, heads * stride),
        )
        if window_kv is not None:
            _, _, first_token, recent = load_visible(visible, t, queries)
            run = in_rows(window_kv, first_token, window_rows, width)
            for j in range(0, recent, SLOTS):
                total = _turned(tl.zeros((HEADS, SLOTS), tl.float32), BY_COLUMNS)
                for column in range(0, width, WIDTH):
                    tile = load_tile(query, stride, head, heads, column, width, HEADS, WIDTH)
                    keys = load_tile(run, width, j, recent, column, width, SLOTS, WIDTH)
                    total = _product(tile, tl.trans(keys), total, BY_COLUMNS)
                store_tile(own, slots, head, heads, j, slots, _turned(total, BY_COLUMNS))
        if bank is not None:
            for j in range(window_slots, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
                chosen = tl.load(in_rows(rows, t, band_rows, slots) + j + tl.arange(0, SLOTS))
                total = _add_dots(
                    _turned(tl.zeros((HEADS, SLOTS), tl.float32), BY_COLUMNS), query, stride, head, heads, width,
                    in_batch(bank, bank_rows, bank_width), bank_width, chosen, HEADS, WIDTH, BY_COLUMNS,
                )  # fmt: skip
                if rope is not None:
                    total = _add_dots(
                        total, in_rows(rope, band + t, queries, heads * rope_width), rope_width,
                        head, heads, rope_width, in_batch(rope_bank, bank_rows, rope_bank_width), rope_bank_width,
                        chosen, HEADS, ROPE_WIDTH, BY_COLUMNS,
                    )  # fmt: skip
                store_tile(own, slots, head, heads, j, slots, _turned(total, BY_COLUMNS))


@kernel
def weigh(
    result, weights, bank, window_kv, rows, counts, visible, queries, band, band_rows, slots, window_slots,
    bank_rows, window_rows, heads, stride, width, bank_width,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, BY_COLUMNS: tl.constexpr,
):  # fmt: skip
    """result = weights·keys."""
    columns = tl.cdiv(width, WIDTH)
    tiles = tl.cdiv(heads, HEADS) * columns
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, head, column = task // tiles, task % tiles // columns * HEADS, task % columns * WIDTH
        own = in_rows(weights, t, band_rows, offset(heads, slots))
        total = _turned(tl.zeros((HEADS, WIDTH), tl.float32), BY_COLUMNS)
        if window_kv is not None:
            _, _, first_token, recent = load_visible(visible, t, queries)
            run = in_rows(window_kv, first_token, window_rows, width)
            for j in range(0, recent, SLOTS):
                keys = load_tile(run, width, j, recent, column, width, SLOTS, WIDTH)
                total = _product(load_tile(own, slots, head, heads, j, slots, HEADS, SLOTS), keys, total, BY_COLUMNS)
        if bank is not None:
            for j in range(window_slots, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
                chosen = tl.load(in_rows(rows, t, band_rows, slots) + j + tl.arange(0, SLOTS))
                keys = tl.load(bank_tile(in_batch(bank, bank_rows, bank_width), bank_width, chosen, column, WIDTH))
                total = _product(load_tile(own, slots, head, heads, j, slots, HEADS, SLOTS), keys, total, BY_COLUMNS)
        total = _turned(total, BY_COLUMNS)
        store_tile(in_rows(result, band + t, queries, heads * stride), stride, head, heads, column, width, total)


@triton.jit
def _add_outer(total, weights, slots, j, factors, stride, heads, column, width, HEADS: tl.constexpr):
    for head in range(0, heads, HEADS):
        left = tl.trans(load_tile(weights, slots, head, heads, j, slots, HEADS, total.shape[0]))
        right = load_tile(factors, stride, head, heads, column, width, HEADS, total.shape[1])
        total = _product(left, right, total, BY_COLUMNS=False)
    return total


@kernel
def scatter(
    bank, terms, weights, factors, more_weights, more_factors, rows, counts, queries, band, band_rows, slots,
    window_slots, first, count, bank_rows, heads, more_stride, width, bank_width,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Adds weightsᵀ·factors, and a second such product, into the slots' rows of a wide bank.

    It serves `count` queries of a band. Given `terms` [batch, count, entry slots, bank_width], it leaves them there.
    """
    columns, listed = tl.cdiv(width, WIDTH), slots - window_slots
    tiles = listed // SLOTS * columns
    for task in range(tl.program_id(0), count * tiles, tl.num_programs(0)):
        t, j, column = first + task // tiles, window_slots + task % tiles // columns * SLOTS, task % columns * WIDTH
        if j < tl.load(in_rows(counts, t, band_rows, 1)):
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
                chosen = tl.load(in_rows(rows, t, band_rows, slots) + j + tl.arange(0, SLOTS))
                target = bank_tile(in_batch(bank, bank_rows, bank_width), bank_width, chosen, column, WIDTH)
                tl.atomic_add(target, total, sem="relaxed")
            else:
                own = in_rows(terms, t - first, count, offset(listed, bank_width))
                store_tile(own, bank_width, j - window_slots, listed, column, bank_width, total)


@triton.jit
def _add_window_outer(total, weights, slots, live, sound, factors, stride, head, heads, column, width):
    left = load_tile(weights, slots, head, heads, 0, total.shape[0], sound.shape[0], total.shape[0])
    left = tl.where(live[None, :], left.to(tl.float32), 0.0).to(left.dtype)
    right = load_tile(factors, stride, head, heads, column, width, sound.shape[0], total.shape[1])
    return dot(tl.trans(left), tl.where(sound[:, None], right.to(tl.float32), 0.0).to(right.dtype), total)


@kernel
def window_gradients(
    d_window, d_dots, query, probabilities, d_output, means, visible, queries, band, band_rows, slots, window_rows,
    heads, width, halvings, HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of the window's wide gradient, and adds the terms of all its readers in the band.

    A reader's weights are read at the tile's place among its slots, and so up to SLOTS outside them.
    """
    spans, columns = in_rows(visible, 0, queries, 4) + 2, tl.cdiv(width, WIDTH)
    d_window, last = in_batch(d_window, window_rows, width), spans + offset(band_rows - 1, 4)
    low, high = tl.load(spans), tl.load(last) + tl.load(last + 1)
    for task in range(tl.program_id(0), tl.cdiv(high - low, SLOTS) * columns, tl.num_programs(0)):
        row, column = low + task // columns * SLOTS, task % columns * WIDTH
        first, stop = readers(spans, 0, band_rows, row, row + SLOTS, halvings)
        total = tl.zeros((SLOTS, WIDTH), tl.float32)
        for t in range(first, stop):
            _, _, first_token, recent = load_visible(visible, t, queries)
            j = row - first_token
            at = in_rows(j, t, band_rows, offset(heads, slots))
            slot = positions(SLOTS) + j.to(tl.float32)
            live = (slot >= 0) & (slot < recent.to(tl.float32))
            for head in range(0, tl.minimum(recent, 1) * heads, HEADS):
                # A head that holds NaN is read as zeros, or it would spoil keys that it does not see. Its weights,
                # which are NaN too, still reach the others.
                sound = tl.abs(load_vector(in_rows(means, t, band_rows, heads), head, heads, HEADS)) < INFINITY
                own = in_rows(0, band + t, queries, heads * width)
                total = _add_window_outer(
                    total, d_dots + at, slots, live, sound, query + own, width, head, heads, column, width
                )
                total = _add_window_outer(
                    total, probabilities + at, slots, live, sound, d_output + own, width, head, heads, column, width
                )
        total += load_tile(d_window, width, row, high, column, width, SLOTS, WIDTH)
        store_tile(d_window, width, row, high, column, width, total)
