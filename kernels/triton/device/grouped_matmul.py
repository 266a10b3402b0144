# mypy: allow-untyped-defs
"""Grouped matmul. Every program walks the group list and takes its turn of each group's tiles."""

import triton
import triton.language as tl

from .numerics import dot
from .tiles import first_turn, load_tile, load_vector, offset, segment_end, store_tile


@triton.jit
def product(
    a, a_stride, b, b_stride, row, rows, column, columns, start, stop,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The tile at (row, column) of a[:, start:stop] · b[start:stop]."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(start, stop, DEPTH):
        if A_TRANSPOSED:
            left = tl.trans(load_tile(a, a_stride, k, stop, row, rows, DEPTH, ROWS))
        else:
            left = load_tile(a, a_stride, row, rows, k, stop, ROWS, DEPTH)
        if B_TRANSPOSED:
            right = tl.trans(load_tile(b, b_stride, column, columns, k, stop, COLUMNS, DEPTH))
        else:
            right = load_tile(b, b_stride, k, stop, column, columns, DEPTH, COLUMNS)
        total = dot(left, right, total)
    return total


@triton.jit
def grouped_rows(
    y, a, a_stride, b, b_stride, b_group_stride, bias, group_list, groups, rows, columns, depth,
    SIZES: tl.constexpr, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """y[rows of g] = a[rows of g] · b[g] + bias[g], and zero past the last group. With no list it is a plain matmul."""
    across = tl.cdiv(columns, COLUMNS)
    start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for group in range(groups):
        end = segment_end(group_list, group, start, rows, SIZES)
        tiles = tl.cdiv(end - start, ROWS) * across
        for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
            row, column = start + tile // across * ROWS, tile % across * COLUMNS
            total = product(
                a, a_stride, b + offset(group, b_group_stride), b_stride, row, end, column, columns, 0, depth,
                A_TRANSPOSED, B_TRANSPOSED, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
            if bias is not None:
                total += load_vector(bias + offset(group, columns), column, columns, COLUMNS)[None, :]
            store_tile(y, columns, row, end, column, columns, total)
        start, dealt = end, dealt + tiles
    if group_list is not None:
        zeros = tl.zeros((16, COLUMNS), y.dtype.element_ty)
        for tile in range(tl.program_id(0), tl.cdiv(rows - start, 16) * across, tl.num_programs(0)):
            store_tile(y, columns, start + tile // across * 16, rows, tile % across * COLUMNS, columns, zeros)


@triton.jit
def grouped_outer(
    y, y_stride, y_group_stride, a, a_stride, b, b_stride, group_list, groups, rows, columns, depth,
    SIZES: tl.constexpr, ACCUMULATE: tl.constexpr, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """y[g] = a[:, part g] · b[part g], or that added to y[g]."""
    across = tl.cdiv(columns, COLUMNS)
    tiles = offset(tl.cdiv(rows, ROWS), across)
    start = tl.cast(0, tl.int64)
    for group in range(groups):
        end = segment_end(group_list, group, start, depth, SIZES)
        target = y + offset(group, y_group_stride)
        # The matrix unit clears its accumulator with the first product, so an empty group must not reach it.
        for tile in range(first_turn(group * tiles), tl.where(end > start, tiles, 0), tl.num_programs(0)):
            row, column = tile // across * ROWS, tile % across * COLUMNS
            total = product(
                a, a_stride, b, b_stride, row, rows, column, columns, start, end,
                A_TRANSPOSED, B_TRANSPOSED, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
            if ACCUMULATE:
                total += load_tile(target, y_stride, row, rows, column, columns, ROWS, COLUMNS)
            store_tile(target, y_stride, row, rows, column, columns, total)
        start = end
    # A walk of its own: with both loops in one, ascendnpu-ir 1.2.0 reads freed memory and often crashes.
    if not ACCUMULATE:
        zeros = tl.zeros((ROWS, COLUMNS), y.dtype.element_ty)
        start = tl.cast(0, tl.int64)
        for group in range(groups):
            end = segment_end(group_list, group, start, depth, SIZES)
            target = y + offset(group, y_group_stride)
            for tile in range(first_turn(group * tiles), tl.where(end > start, 0, tiles), tl.num_programs(0)):
                store_tile(target, y_stride, tile // across * ROWS, rows, tile % across * COLUMNS, columns, zeros)
            start = end
