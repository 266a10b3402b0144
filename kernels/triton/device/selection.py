# mypy: allow-untyped-defs
"""Choosing each query's entries, a band of queries at a time. The grid's second axis is the batch."""

import triton
import triton.language as tl

from .dsa import in_batch, indexer_scores, next_document
from .numerics import INFINITY
from .slots import in_rows, load_visible
from .tiles import first_turn, kernel, positions, store_tile

LARGEST = tl.constexpr(3.4028234663852886e38)


@kernel
def score_entries(
    scores, index_query, index_key, weights, query_ends, key_ends, documents, queries, keys, entries, band, band_rows,
    slots, ratio, index_query_pitch, index_key_pitch, index_heads, index_width,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, INDEX_WIDTH: tl.constexpr, INDEX_PARTS: tl.constexpr,
):  # fmt: skip
    """Fills the tiles of `scores` [batch, band_rows, slots] that have a visible entry.

    A hidden entry gets the only -inf, and NaN becomes the only +inf.
    """
    index_query = in_batch(index_query, index_query_pitch, index_heads * index_width)
    index_key, weights = in_batch(index_key, index_key_pitch, index_width), in_batch(weights, index_heads, queries)
    scores = in_batch(scores, band_rows, slots)
    q_start, k_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    e_start = tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, first = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        e_end, stop = tl.minimum(e_start + (k_end - k_start) // ratio, entries), tl.minimum(q_end, band + band_rows)
        for i in range(tl.maximum(first, band), stop, QUERIES):
            seen = i + 1 + k_end - q_end - k_start
            tiles = tl.cdiv(tl.minimum((seen + tl.minimum(QUERIES, stop - i) - 1) // ratio, e_end - e_start), KEYS)
            for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
                j = tile * KEYS
                found = indexer_scores(
                    index_query, index_key, weights, i, stop, e_start + j, e_end, queries, index_heads, index_width,
                    QUERIES, KEYS, INDEX_WIDTH, INDEX_PARTS,
                )  # fmt: skip
                found = tl.where(found == found, tl.minimum(tl.maximum(found, -LARGEST), LARGEST), INFINITY)
                reach = positions(QUERIES) + tl.minimum(seen - j * ratio, KEYS * ratio).to(tl.float32)
                visible = ((positions(KEYS) + 1) * ratio)[None, :] <= reach[:, None]
                store_tile(
                    scores, slots, i - band, stop - band, j, e_end - e_start, tl.where(visible, found, -INFINITY)
                )
            dealt += tiles
        q_start, k_start, e_start = q_end, k_end, e_end


@triton.jit
def _ranks(scores, entries, real):
    """Unsigned integers in the order of the scores, in which both zeros are one."""
    values = tl.load(scores + entries, real, 0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _threshold(scores, seen, count, ENTRIES: tl.constexpr):
    """The rank of the last of the best `count`, and how many of them have it. Each pass finds one byte."""
    threshold, known, digits = tl.cast(0, tl.uint32), tl.cast(0, tl.uint32), tl.arange(0, 256)
    count = tl.cast(count, tl.int32)  # Triton makes a 1 a constant, which no loop may change
    for byte in range(4):
        shift, sizes = tl.cast(24 - 8 * byte, tl.uint32), tl.zeros((256,), tl.int32)
        for j in range(0, seen, ENTRIES):
            entries = j + tl.arange(0, ENTRIES)
            ranks = _ranks(scores, entries, entries < seen)
            undecided = (entries < seen) & (ranks & known == threshold)
            sizes += tl.histogram((ranks >> shift & 255).to(tl.int32), 256, undecided)
        digit = tl.max(tl.where(tl.cumsum(sizes, 0, reverse=True) >= count, digits, 0))
        count -= tl.sum(tl.where(digits > digit, sizes, 0))
        threshold, known = threshold | digit.to(tl.uint32) << shift, known | tl.cast(255, tl.uint32) << shift
    return threshold, count


@kernel
def select_entries(
    indices, scores, visible, queries, band, band_rows, slots, top_k, ENTRIES: tl.constexpr, SLOTS: tl.constexpr
):
    """For CUDA. A program selects one query's best `top_k` by radix, and then sorts only those. They fit in SLOTS."""
    _, seen, _, _ = load_visible(visible, band + tl.program_id(0), queries)
    scores = in_rows(scores, tl.program_id(0), band_rows, slots)
    indices, i = in_rows(indices, band + tl.program_id(0), queries, top_k), tl.arange(0, SLOTS)
    chosen = i
    if seen > top_k:
        threshold, ties_left = _threshold(scores, seen, top_k, ENTRIES)
        filled = 0
        for j in range(0, seen, ENTRIES):
            entries = j + tl.arange(0, ENTRIES)
            ranks = _ranks(scores, entries, entries < seen)
            ties = ((entries < seen) & (ranks == threshold)).to(tl.int32)
            taken = ((entries < seen) & (ranks > threshold)).to(tl.int32) | ties & (tl.cumsum(ties, 0) <= ties_left)
            tl.store(indices + filled + tl.cumsum(taken, 0) - 1, entries, taken != 0)
            filled, ties_left = filled + tl.sum(taken), ties_left - tl.sum(ties)
        tl.debug_barrier()
        chosen = tl.load(indices + i, i < top_k, 0)
        tl.debug_barrier()
    # Among equal scores the lower entry comes first. An empty slot is 0, which comes last.
    real = i < tl.minimum(seen, top_k)
    keys = _ranks(scores, chosen, real).to(tl.int64) << 31 | (2**31 - 1 - chosen)
    keys = tl.sort(tl.where(real, keys, 0), descending=True)
    tl.store(indices + i, tl.where(real, 2**31 - 1 - (keys & 2**31 - 1).to(tl.int32), -1), i < top_k)
