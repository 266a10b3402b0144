# mypy: allow-untyped-defs
"""The indexer loss. The grid's second axis is the batch; the first shares out the tiles of each document in turn.

No tile crosses a document's edge, so padding and other documents are never read. Queries and keys are contiguous
[batch, tokens, heads, width], and their `pitch` is the tokens from one batch row to the next: 0 if all share one.
What has one number for each query and head is [batch, heads, queries], and wide.
"""

import triton
import triton.language as tl

from .numerics import INFINITY, dot, relu, wide_dot, wide_dot_by_columns
from .tiles import (
    first_turn,
    kernel,
    load_tile,
    load_vector,
    load_wide,
    offset,
    positions,
    segment_end,
    store_tile,
    store_vector,
)


@triton.jit
def in_batch(base, rows, stride):
    return base + offset(tl.program_id(1), rows) * stride


@triton.jit
def next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys):
    """Its two ends, and its first query that sees a key. Query i sees the keys from k_start to i + k_end − q_end."""
    index = offset(tl.program_id(1), documents) + document
    q_end = segment_end(query_ends, index, q_start, queries, False)
    k_end = segment_end(key_ends, index, k_start, keys, False)
    return q_end, k_end, tl.maximum(q_start, q_end - (k_end - k_start))


@triton.jit
def _visible(rows, reach, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Of a tile with `rows` real queries, the first of which sees up to column `reach`."""
    i = positions(QUERIES)
    last = tl.where(i < tl.minimum(rows, QUERIES).to(tl.float32), i + tl.minimum(reach, KEYS).to(tl.float32), -1.0)
    return positions(KEYS)[None, :] <= last[:, None]


@triton.jit
def _add_part(total, q, q_stride, i, q_end, k, k_stride, j, k_end, column, width, WIDTH: tl.constexpr):
    left = load_tile(q, q_stride, i, q_end, column, width, total.shape[0], WIDTH)
    return dot(left, tl.trans(load_tile(k, k_stride, j, k_end, column, width, total.shape[1], WIDTH)), total)


@triton.jit
def _add_dots(total, q, q_stride, i, q_end, k, k_stride, j, k_end, width, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    """total + q·kᵀ, in PARTS of WIDTH columns. Many parts make a loop: unrolled, they would spill a GPU's registers."""
    if PARTS > 2:
        for column in range(0, width, WIDTH):
            total = _add_part(total, q, q_stride, i, q_end, k, k_stride, j, k_end, column, width, WIDTH)
    else:
        for part in tl.static_range(PARTS):
            total = _add_part(total, q, q_stride, i, q_end, k, k_stride, j, k_end, part * WIDTH, width, WIDTH)
    return total


@triton.jit
def _index_dots(
    index_query, index_key, head, i, q_end, j, k_end, heads, width,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    zeros, q = tl.zeros((QUERIES, KEYS), tl.float32), index_query + head * width
    if QUERIES < KEYS:  # wgmma needs the longer side as its rows
        dots = _add_dots(tl.trans(zeros), index_key, width, j, k_end, q, heads * width, i, q_end, width, WIDTH, PARTS)
        dots = tl.trans(dots)
    else:
        dots = _add_dots(zeros, q, heads * width, i, q_end, index_key, width, j, k_end, width, WIDTH, PARTS)
    return dots


@triton.jit
def indexer_scores(
    index_query, index_key, weights, i, q_end, j, k_end, queries, heads, width,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    scores = tl.zeros((QUERIES, KEYS), tl.float32)
    for head in range(heads):
        dots = _index_dots(index_query, index_key, head, i, q_end, j, k_end, heads, width, QUERIES, KEYS, WIDTH, PARTS)
        w = load_vector(weights + offset(head, queries), i, q_end, QUERIES)
        scores += w[:, None] * relu(dots)
    return scores


@triton.jit
def _head_dots(
    total, query, key, head, i, q_end, j, k_end, query_pitch, key_pitch, heads, query_heads, key_heads, width,
    WIDTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Adds one head's q·k. Fewer than `heads` heads are shared by runs of neighbours."""
    q = in_batch(query, query_pitch, query_heads * width) + head // (heads // query_heads) * width
    k = in_batch(key, key_pitch, key_heads * width) + head // (heads // key_heads) * width
    return _add_dots(total, q, query_heads * width, i, q_end, k, key_heads * width, j, k_end, width, WIDTH, PARTS)


@triton.jit
def _attention_logits(
    query, key, query_rope, key_rope, head, i, q_end, j, k_end,
    query_pitch, key_pitch, query_rope_pitch, key_rope_pitch,
    heads, key_heads, width, query_rope_heads, key_rope_heads, rope_width, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ROPE_WIDTH: tl.constexpr, ROPE_PARTS: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((QUERIES, KEYS), tl.float32)
    total = _head_dots(
        total, query, key, head, i, q_end, j, k_end,
        query_pitch, key_pitch, heads, heads, key_heads, width, WIDTH, PARTS,
    )  # fmt: skip
    if query_rope is not None:
        total = _head_dots(
            total, query_rope, key_rope, head, i, q_end, j, k_end,
            query_rope_pitch, key_rope_pitch,
            heads, query_rope_heads, key_rope_heads, rope_width, ROPE_WIDTH, ROPE_PARTS,
        )  # fmt: skip
    return total * scale


@triton.jit
def _fold(top, total, logits, visible):
    """One step of the running maximum and sum of exponentials."""
    logits = tl.where(visible, logits, -INFINITY)
    new_top = tl.maximum(top, tl.max(logits, 1))
    shift = tl.where(new_top == -INFINITY, 0.0, new_top)
    return new_top, total * tl.exp(top - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)


@triton.jit
def _store_statistics(maximum, exp_sum, start, stop, top, total):
    store_vector(maximum, start, stop, tl.where(total == total, top, total))  # tl.max passes over NaN
    store_vector(exp_sum, start, stop, total)


@kernel
def indexer_lse(
    maximum, exp_sum, index_query, index_key, weights, query_ends, key_ends, documents, queries, keys,
    index_query_pitch, index_key_pitch, index_heads, index_width,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, INDEX_WIDTH: tl.constexpr, INDEX_PARTS: tl.constexpr,
):  # fmt: skip
    maximum, exp_sum = in_batch(maximum, 1, queries), in_batch(exp_sum, 1, queries)
    index_query = in_batch(index_query, index_query_pitch, index_heads * index_width)
    index_key, weights = in_batch(index_key, index_key_pitch, index_width), in_batch(weights, index_heads, queries)
    q_start, k_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, first = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        tiles = tl.cdiv(q_end - first, QUERIES)
        for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
            i = first + tile * QUERIES
            last = i + k_end - q_end
            top, total = tl.full((QUERIES,), -INFINITY, tl.float32), tl.zeros((QUERIES,), tl.float32)
            for j in range(k_start, tl.minimum(last + QUERIES, k_end), KEYS):
                scores = indexer_scores(
                    index_query, index_key, weights, i, q_end, j, k_end, queries, index_heads, index_width,
                    QUERIES, KEYS, INDEX_WIDTH, INDEX_PARTS,
                )  # fmt: skip
                top, total = _fold(top, total, scores, _visible(q_end - i, last - j, QUERIES, KEYS))
            _store_statistics(maximum, exp_sum, i, q_end, top, total)
        q_start, k_start, dealt = q_end, k_end, dealt + tiles


@kernel
def attention_lse(
    maximum, exp_sum, query, key, query_rope, key_rope, query_ends, key_ends, documents, queries, keys,
    query_pitch, key_pitch, query_rope_pitch, key_rope_pitch,
    heads, key_heads, width, query_rope_heads, key_rope_heads, rope_width, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ROPE_WIDTH: tl.constexpr, ROPE_PARTS: tl.constexpr,
):  # fmt: skip
    maximum, exp_sum = in_batch(maximum, heads, queries), in_batch(exp_sum, heads, queries)
    q_start, k_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, first = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        tiles = tl.cdiv(q_end - first, QUERIES) * heads
        for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
            i, head = first + tile // heads * QUERIES, tile % heads
            last = i + k_end - q_end
            top, total = tl.full((QUERIES,), -INFINITY, tl.float32), tl.zeros((QUERIES,), tl.float32)
            for j in range(k_start, tl.minimum(last + QUERIES, k_end), KEYS):
                logits = _attention_logits(
                    query, key, query_rope, key_rope, head, i, q_end, j, k_end,
                    query_pitch, key_pitch, query_rope_pitch, key_rope_pitch,
                    heads, key_heads, width, query_rope_heads, key_rope_heads, rope_width, scale,
                    QUERIES, KEYS, WIDTH, PARTS, ROPE_WIDTH, ROPE_PARTS,
                )  # fmt: skip
                top, total = _fold(top, total, logits, _visible(q_end - i, last - j, QUERIES, KEYS))
            _store_statistics(maximum + offset(head, queries), exp_sum + offset(head, queries), i, q_end, top, total)
        q_start, k_start, dealt = q_end, k_end, dealt + tiles


@kernel
def divergence(
    sums, d_scores, index_query, index_key, weights, query, key, query_rope, key_rope,
    softmax_max, softmax_sum, indexer_max, indexer_sum, query_ends, key_ends, documents, queries, keys, band, band_rows,
    index_query_pitch, index_key_pitch, query_pitch, key_pitch, query_rope_pitch, key_rope_pitch,
    index_heads, index_width, heads, key_heads, width, query_rope_heads, key_rope_heads, rope_width, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, INDEX_WIDTH: tl.constexpr, INDEX_PARTS: tl.constexpr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ROPE_WIDTH: tl.constexpr, ROPE_PARTS: tl.constexpr,
):  # fmt: skip
    """For `band_rows` queries from `band` on: this program's `sums` of KL, and d_scores [batch, band_rows, keys]."""
    index_query = in_batch(index_query, index_query_pitch, index_heads * index_width)
    index_key, weights = in_batch(index_key, index_key_pitch, index_width), in_batch(weights, index_heads, queries)
    softmax_max, softmax_sum = in_batch(softmax_max, heads, queries), in_batch(softmax_sum, heads, queries)
    indexer_max, indexer_sum = in_batch(indexer_max, 1, queries), in_batch(indexer_sum, 1, queries)
    kl = tl.zeros((QUERIES,), tl.float32)
    q_start, k_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, first = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        stop = tl.minimum(q_end, band + band_rows)
        for i in range(tl.maximum(first, band), stop, QUERIES):
            last = i + k_end - q_end
            tiles = tl.cdiv(tl.minimum(last + QUERIES, k_end) - k_start, KEYS)
            for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
                j = k_start + tile * KEYS
                p = tl.zeros((QUERIES, KEYS), tl.float32)
                for head in range(heads):
                    logits = _attention_logits(
                        query, key, query_rope, key_rope, head, i, stop, j, k_end,
                        query_pitch, key_pitch, query_rope_pitch, key_rope_pitch,
                        heads, key_heads, width, query_rope_heads, key_rope_heads, rope_width, scale,
                        QUERIES, KEYS, WIDTH, PARTS, ROPE_WIDTH, ROPE_PARTS,
                    )  # fmt: skip
                    top = load_vector(softmax_max + offset(head, queries), i, stop, QUERIES)
                    share = 1 / (load_vector(softmax_sum + offset(head, queries), i, stop, QUERIES) * heads)
                    p += tl.exp(logits - top[:, None]) * share[:, None]
                scores = indexer_scores(
                    index_query, index_key, weights, i, stop, j, k_end, queries, index_heads, index_width,
                    QUERIES, KEYS, INDEX_WIDTH, INDEX_PARTS,
                )  # fmt: skip
                log_y = scores - load_vector(indexer_max, i, stop, QUERIES)[:, None]
                log_y -= tl.log(load_vector(indexer_sum, i, stop, QUERIES))[:, None]
                visible = _visible(stop - i, last - j, QUERIES, KEYS)
                kl += tl.sum(tl.where(visible, p * (tl.log(tl.where(p == 0, 1.0, p)) - log_y), 0.0), 1)
                if d_scores is not None:
                    gap = tl.where(visible, tl.exp(log_y) - p, 0.0)
                    store_tile(in_batch(d_scores, band_rows, keys), keys, i - band, stop - band, j, k_end, gap)
            dealt += tiles
        q_start, k_start = q_end, k_end
    store_vector(in_batch(sums, tl.num_programs(0), QUERIES) + tl.program_id(0) * QUERIES, 0, QUERIES, kl)


@triton.jit
def _add_terms(wide, right, total):
    """A tile is deeper than high only for the sake of wgmma."""
    return wide_dot_by_columns(wide, right, total) if wide.shape[0] < wide.shape[1] else wide_dot(wide, right, total)


@kernel
def query_gradients(
    d_query, d_weights, d_scores, index_query, index_key, weights, query_ends, key_ends, documents, queries, keys,
    band, band_rows, index_query_pitch, index_key_pitch, index_heads, index_width,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, INDEX_WIDTH: tl.constexpr, INDEX_PARTS: tl.constexpr,
):  # fmt: skip
    """With g = Σⱼ d_scoresⱼ·[q·kⱼ > 0]·kⱼ, one head's d_query is w·g and its d_weights is q·g."""
    WHOLE: tl.constexpr = INDEX_WIDTH * INDEX_PARTS
    stride = index_heads * index_width
    d_query, index_query = in_batch(d_query, queries, stride), in_batch(index_query, index_query_pitch, stride)
    d_weights, weights = in_batch(d_weights, index_heads, queries), in_batch(weights, index_heads, queries)
    d_scores, index_key = in_batch(d_scores, band_rows, keys), in_batch(index_key, index_key_pitch, index_width)
    q_start, k_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, first = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        first, stop = tl.maximum(first, band), tl.minimum(q_end, band + band_rows)
        tiles = tl.cdiv(tl.maximum(stop - first, 0), QUERIES) * index_heads
        for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
            i, head = first + tile // index_heads * QUERIES, tile % index_heads
            g, seen = tl.zeros((QUERIES, WHOLE), tl.float32), tl.minimum(i + QUERIES, stop) + k_end - q_end
            for j in range(k_start, seen, KEYS):
                dots = _index_dots(
                    index_query, index_key, head, i, stop, j, k_end, index_heads, index_width,
                    QUERIES, KEYS, INDEX_WIDTH, INDEX_PARTS,
                )  # fmt: skip
                k = load_tile(index_key, index_width, j, k_end, 0, index_width, KEYS, WHOLE)
                gap = load_tile(d_scores, keys, i - band, stop - band, j, seen, QUERIES, KEYS)
                g = _add_terms(tl.where(dots > 0, gap, 0.0), k, g)
            w = load_vector(weights + offset(head, queries), i, stop, QUERIES)
            store_tile(d_query + head * index_width, stride, i, stop, 0, index_width, w[:, None] * g)
            wide_q = load_wide(index_query + head * index_width, stride, i, stop, 0, index_width, QUERIES, WHOLE)
            # Ascend's cube works out only the columns that were loaded, so the others need not be zero.
            real = positions(WHOLE)[None, :] < tl.cast(index_width, tl.float32)
            store_vector(d_weights + offset(head, queries), i, stop, tl.sum(tl.where(real, wide_q * g, 0.0), 1))
        q_start, k_start, dealt = q_end, k_end, dealt + tiles


@kernel
def key_gradients(
    d_key, d_scores, index_query, index_key, weights, query_ends, key_ends, documents, queries, keys,
    band, band_rows, index_query_pitch, index_key_pitch, index_heads, index_width, parts,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, INDEX_WIDTH: tl.constexpr, INDEX_PARTS: tl.constexpr,
):  # fmt: skip
    """Adds the band's share to d_key [batch, keys, parts, width]. Each part sums some of the heads.

    One program owns each part of a tile of keys, so there are no atomics.
    """
    WHOLE: tl.constexpr = INDEX_WIDTH * INDEX_PARTS
    stride, heads = index_heads * index_width, index_heads // parts
    d_key, index_key = in_batch(d_key, keys, parts * index_width), in_batch(index_key, index_key_pitch, index_width)
    index_query, weights = in_batch(index_query, index_query_pitch, stride), in_batch(weights, index_heads, queries)
    d_scores = in_batch(d_scores, band_rows, keys)
    q_start, k_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, first = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        first, stop = tl.maximum(first, band), tl.minimum(q_end, band + band_rows)
        tiles = tl.where(first < stop, tl.cdiv(stop + k_end - q_end - k_start, KEYS) * parts, 0)
        for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
            j, part = k_start + tile // parts * KEYS, tile % parts
            # Start at the first tile of queries that sees key j: `divergence` need not have written the others.
            skipped = tl.maximum(j + q_end - k_end - first, 0) // QUERIES
            total = tl.zeros((KEYS, WHOLE), tl.float32)
            for step in range(skipped * heads, tl.cdiv(stop - first, QUERIES) * heads):
                i, head = first + step // heads * QUERIES, part * heads + step % heads
                dots = _index_dots(
                    index_query, index_key, head, i, stop, j, k_end, index_heads, index_width,
                    QUERIES, KEYS, INDEX_WIDTH, INDEX_PARTS,
                )  # fmt: skip
                q = load_tile(index_query + head * index_width, stride, i, stop, 0, index_width, QUERIES, WHOLE)
                gap = load_tile(d_scores, keys, i - band, stop - band, j, k_end, QUERIES, KEYS)
                w = load_vector(weights + offset(head, queries), i, stop, QUERIES)
                total = _add_terms(tl.trans(tl.where(dots > 0, w[:, None] * gap, 0.0)), q, total)
            target = d_key + part * index_width
            total += load_tile(target, parts * index_width, j, k_end, 0, index_width, KEYS, WHOLE)
            store_tile(target, parts * index_width, j, k_end, 0, index_width, total)
        q_start, k_start, dealt = q_end, k_end, dealt + tiles
