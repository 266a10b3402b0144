# mypy: allow-untyped-defs
"""Pooling groups of tokens into entries. The grid's second axis is the batch, and all arrays are contiguous.

Under overlap, HALVES is 2: an entry takes the first halves of the group before, and the second halves of its own.
"""

import triton
import triton.language as tl

from .dsa import in_batch
from .numerics import INFINITY
from .tiles import first_turn, kernel, load_vector, load_wide, offset, positions, segment_end, store_tile, store_vector


@triton.jit
def _members(kv, gate, bias, stride, row, ratio, column, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    logits = load_wide(gate, stride, row, ratio, column, width, ROWS, WIDTH)
    logits += load_wide(bias, stride, row, ratio, column, width, ROWS, WIDTH)
    real = positions(ROWS)[:, None] < tl.cast(ratio - row, tl.float32)
    return load_wide(kv, stride, row, ratio, column, width, ROWS, WIDTH), tl.where(real, logits, -INFINITY)


@kernel
def pool(
    pooled, starts, d_kv, d_gate, d_logits, kv, gate, bias, ends, documents, tokens, entries, ratio, width,
    HALVES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Forward fills `pooled` and `starts`. Backward reads the cotangent in `pooled`, and fills the gradients.

    `d_logits` [batch, entries, ratio, channels] holds the terms of the bias's. What no entry reaches is left alone.
    """
    stride, columns, steps = HALVES * width, tl.cdiv(width, WIDTH), tl.cdiv(ratio, ROWS)
    bias, origin = in_batch(bias, ratio, stride), offset(tl.program_id(1), tokens)
    start, e_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        end = segment_end(ends, offset(tl.program_id(1), documents) + document, start, tokens, False)
        groups = tl.minimum((end - start) // ratio, entries - e_start)
        for tile in range(first_turn(dealt), groups * columns, tl.num_programs(0)):
            group, column = tile // columns, tile % columns * WIDTH
            entry = offset(tl.program_id(1), entries) + e_start + group
            first_step = tl.maximum(HALVES - 1 - group, 0).to(tl.int32) * steps
            first_token = origin + start + (group + 1 - HALVES) * ratio
            top, total = tl.full((WIDTH,), -INFINITY, tl.float32), tl.zeros((WIDTH,), tl.float32)
            mean = tl.zeros((WIDTH,), tl.float32)
            for step in range(first_step, HALVES * steps):
                half, row = step // steps, step % steps * ROWS
                at = (first_token + half * ratio) * stride + half * width
                values, logits = _members(
                    kv + at, gate + at, bias + half * width, stride, row, ratio, column, width, ROWS, WIDTH
                )
                new_top = tl.maximum(top, tl.max(logits, 0))
                shift = tl.where(new_top == -INFINITY, 0.0, new_top)
                weights, decay = tl.exp(logits - shift[None, :]), tl.exp(top - shift)
                top, total = new_top, total * decay + tl.sum(weights, 0)
                mean = mean * decay + tl.sum(weights * values, 0)
            mean /= total
            if d_kv is None:
                store_vector(pooled + entry * width, column, width, mean)
                tl.store(starts + entry, tl.cast(group, tl.int64) * ratio)
            else:
                seed = load_vector(pooled + entry * width, column, width, WIDTH) / total
                for step in range(first_step, HALVES * steps):
                    half, row = step // steps, step % steps * ROWS
                    at = (first_token + half * ratio) * stride + half * width
                    values, logits = _members(
                        kv + at, gate + at, bias + half * width, stride, row, ratio, column, width, ROWS, WIDTH
                    )
                    d_values = tl.exp(logits - top[None, :]) * seed[None, :]
                    terms = d_values * (values - mean[None, :])
                    store_tile(d_kv + at, stride, row, ratio, column, width, d_values)
                    store_tile(d_gate + at, stride, row, ratio, column, width, terms)
                    store_tile(
                        d_logits + entry * ratio * stride + half * width, stride, row, ratio, column, width, terms
                    )
        start, e_start, dealt = end, e_start + groups, dealt + groups * columns
