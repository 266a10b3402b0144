# mypy: allow-untyped-defs
"""Which keys each query of a band reads. The grid's second axis is the batch.

The keys of a batch row form a *bank*: a row of zeros, the entries, and then the window's tokens. A query's *slots* are
rows of it, and an empty one is row 0. So no gather needs a mask, which Ascend would drop, and no NaN can get in.
"""

import triton
import triton.language as tl

from .dsa import in_batch, indexer_scores, next_document
from .numerics import INFINITY
from .tiles import first_turn, kernel, offset, positions, store_tile

LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _rows_below(wanted, count, first):
    """first + wanted where 0 <= wanted < count, else 0: in arithmetic, since Ascend compares integers one by one."""
    count, first = tl.cast(count, tl.int32), tl.cast(first, tl.int32)
    wanted = tl.minimum(tl.maximum(wanted, -1), count)
    return tl.minimum(tl.minimum(wanted + 1, count - wanted), 1) * (first + wanted)


@kernel
def list_slots(
    rows, counts, indices, query_ends, key_ends, documents, queries, keys, entries, band, band_rows,
    slots, window, top_k, ratio, SLOTS: tl.constexpr,
):  # fmt: skip
    """Fills each query's `rows` as far as its count, a multiple of SLOTS. `counts` comes as zeros."""
    rows, counts, i = in_batch(rows, band_rows, slots), in_batch(counts, band_rows, 1), tl.arange(0, SLOTS)
    q_start, k_start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    e_start = tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, first = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        first, stop = tl.maximum(first, band), tl.minimum(q_end, band + band_rows)
        for query in range(first + first_turn(dealt), stop, tl.num_programs(0)):
            own, end = rows + offset(query - band, slots), query + 1 + k_end - q_end
            visible, recent = tl.minimum((end - k_start) // ratio, entries - e_start), tl.minimum(end - k_start, window)
            for j in range(0, window, SLOTS):
                tl.store(own + j + i, _rows_below(j + i, recent, 1 + entries + end - recent), i < window - j)
            listed = visible.to(tl.int32) if indices is None else tl.cast(top_k, tl.int32)
            count = tl.cdiv(window + listed, SLOTS) * SLOTS
            for j in range(0, count - window, SLOTS):
                if indices is None:
                    wanted = j + i
                else:
                    listing = in_batch(indices, queries, top_k) + offset(query, top_k)
                    wanted = tl.load(listing + j + i, i < tl.maximum(top_k - j, 0), -1)
                tl.store(own + window + j + i, _rows_below(wanted, visible, 1 + e_start), i < count - window - j)
            tl.store(counts + (query - band), count)
        dealt += tl.maximum(stop - first, 0)
        e_start = tl.minimum(e_start + (k_end - k_start) // ratio, entries)
        q_start, k_start = q_end, k_end


@kernel
def score_entries(
    scores, index_query, index_key, weights, query_ends, key_ends, documents, queries, keys, entries, band, band_rows,
    slots, ratio, index_query_pitch, index_key_pitch, index_heads, index_width,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, INDEX_WIDTH: tl.constexpr, INDEX_PARTS: tl.constexpr,
):  # fmt: skip
    """`scores` [batch, band_rows, slots] comes as -inf, which then marks a hidden entry. NaN becomes the only +inf."""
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
            tiles = tl.cdiv(tl.minimum((seen + QUERIES - 1) // ratio, e_end - e_start), KEYS)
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
