# mypy: allow-untyped-defs
"""Pooling groups of tokens into entries. The grid's second axis is the batch, and all arrays are contiguous.

Under overlap, HALVES is 2: an entry takes the first halves of the group before, and the second halves of its own.
"""

import triton
import triton.language as tl

from .dsa import in_batch
from .numerics import INFINITY
from .softmax import softmax_step
from .tiles import first_turn, kernel, load_vector, load_wide, offset, positions, segment_end, store_tile, store_vector


@triton.jit
def _members(kv, gate, bias, stride, row, ratio, column, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    logits = load_wide(gate, stride, row, ratio, column, width, ROWS, WIDTH)
    logits += load_wide(bias, stride, row, ratio, column, width, ROWS, WIDTH)
    real = positions(ROWS)[:, None] < tl.cast(ratio - row, tl.float32)
    return load_wide(kv, stride, row, ratio, column, width, ROWS, WIDTH), tl.where(real, logits, -INFINITY)


@triton.jit
def _statistics(
    kv, gate, bias, group, ratio, column, width, HALVES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    """The softmax's maximum and sum, and the entry. `kv` and `gate` begin at its document."""
    stride, steps = HALVES * width, tl.cdiv(ratio, ROWS)
    top, total = tl.full((WIDTH,), -INFINITY, tl.float32), tl.zeros((WIDTH,), tl.float32)
    mean = tl.zeros((WIDTH,), tl.float32)
    for step in range(_first_step(group, steps, HALVES), HALVES * steps):
        half, row = step // steps, step % steps * ROWS
        at = offset(group + 1 - HALVES + half, ratio) * stride + half * width
        values, logits = _members(
            kv + at, gate + at, bias + half * width, stride, row, ratio, column, width, ROWS, WIDTH
        )
        top, weights, decay = softmax_step(top, logits, 0)
        total, mean = total * decay + tl.sum(weights, 0), mean * decay + tl.sum(weights * values, 0)
    return top, total, mean / total


@triton.jit
def _first_step(group, steps, HALVES: tl.constexpr):
    """A document's first group has none before it."""
    return tl.maximum(HALVES - 1 - group, 0).to(tl.int32) * steps


@kernel
def pool(
    pooled, starts, kv, gate, bias, ends, documents, tokens, entries, ratio, width,
    HALVES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    stride, columns = HALVES * width, tl.cdiv(width, WIDTH)
    kv, gate, bias = in_batch(kv, tokens, stride), in_batch(gate, tokens, stride), in_batch(bias, ratio, stride)
    pooled, starts = in_batch(pooled, entries, width), in_batch(starts, entries, 1)
    start, e_start = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        end = segment_end(ends, offset(tl.program_id(1), documents) + document, start, tokens, False)
        groups = tl.minimum((end - start) // ratio, entries - e_start)
        for tile in range(first_turn(e_start * columns), groups * columns, tl.num_programs(0)):
            group, column = tile // columns, tile % columns * WIDTH
            _, _, mean = _statistics(
                kv + start * stride, gate + start * stride, bias, group, ratio, column, width, HALVES, ROWS, WIDTH
            )
            store_vector(pooled + (e_start + group) * width, column, width, mean)
            tl.store(starts + e_start + group, tl.cast(group, tl.int64) * ratio)
        start, e_start = end, e_start + groups
    for tile in range(first_turn(e_start * columns), (entries - e_start) * columns, tl.num_programs(0)):
        entry = e_start + tile // columns
        store_vector(pooled + entry * width, tile % columns * WIDTH, width, tl.zeros((WIDTH,), tl.float32))
        tl.store(starts + entry, tl.cast(0, tl.int64))


@triton.jit
def _clear(d_kv, d_gate, stride, first, stop, step, column, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    for row in range(first, stop, step):
        store_tile(d_kv, stride, row, stop, column, width, tl.zeros((ROWS, WIDTH), tl.float32))
        store_tile(d_gate, stride, row, stop, column, width, tl.zeros((ROWS, WIDTH), tl.float32))


@kernel
def pool_backward(
    d_kv, d_gate, d_bias, d_pooled, kv, gate, bias, ends, documents, tokens, entries, pieces, ratio, width,
    HALVES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The entries are dealt to `pieces`, each of which sums its own `d_bias`: [batch, pieces, ratio, channels]."""
    stride, columns, steps = HALVES * width, tl.cdiv(width, WIDTH), tl.cdiv(ratio, ROWS)
    kv, gate, bias = in_batch(kv, tokens, stride), in_batch(gate, tokens, stride), in_batch(bias, ratio, stride)
    d_kv, d_gate = in_batch(d_kv, tokens, stride), in_batch(d_gate, tokens, stride)
    for task in range(tl.program_id(0), pieces * columns, tl.num_programs(0)):
        piece, column = task // columns, task % columns * WIDTH
        sums = d_bias + (offset(tl.program_id(1), pieces) + piece) * ratio * stride
        for tile in range(HALVES * steps):
            zeros = tl.zeros((ROWS, WIDTH), tl.float32)
            store_tile(sums + tile // steps * width, stride, tile % steps * ROWS, ratio, column, width, zeros)
        start, e_start = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
        for document in range(documents):
            end = segment_end(ends, offset(tl.program_id(1), documents) + document, start, tokens, False)
            groups = tl.minimum((end - start) // ratio, entries - e_start)
            for group in range((piece + pieces - e_start % pieces) % pieces, groups, pieces):
                top, total, mean = _statistics(
                    kv + start * stride, gate + start * stride, bias, group, ratio, column, width, HALVES, ROWS, WIDTH
                )
                d_entry = in_batch(d_pooled, entries, width) + (e_start + group) * width
                share = load_vector(d_entry, column, width, WIDTH) / total
                tl.debug_barrier()  # another thread may have stored what this one adds to
                for step in range(_first_step(group, steps, HALVES), HALVES * steps):
                    half, row = step // steps, step % steps * ROWS
                    at = (start + (group + 1 - HALVES + half) * ratio) * stride + half * width
                    values, logits = _members(
                        kv + at, gate + at, bias + half * width, stride, row, ratio, column, width, ROWS, WIDTH
                    )
                    d_values = tl.exp(logits - top[None, :]) * share[None, :]
                    terms = d_values * (values - mean[None, :])
                    store_tile(d_kv + at, stride, row, ratio, column, width, d_values)
                    store_tile(d_gate + at, stride, row, ratio, column, width, terms)
                    terms += load_wide(sums + half * width, stride, row, ratio, column, width, ROWS, WIDTH)
                    store_tile(sums + half * width, stride, row, ratio, column, width, terms)
            # No entry reaches an incomplete group, padding, or under overlap the first halves of the last whole one.
            stop = tl.where(document == documents - 1, tl.cast(tokens, tl.int64), end)
            for half in range(HALVES):
                first = start + tl.maximum(groups + 1 - HALVES + half, 0) * ratio + piece * ROWS
                at = half * width
                _clear(d_kv + at, d_gate + at, stride, first, stop, pieces * ROWS, column, width, ROWS, WIDTH)
            start, e_start = end, e_start + groups
