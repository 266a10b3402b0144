# mypy: allow-untyped-defs
"""Which keys each query reads. The grid's second axis is the batch.

`visible` [batch, queries, 4] has, for each query, its document's first entry, how many entries it sees, its window's
first token, and how many tokens that holds. The attention and the sparse loss know of documents only through it.
Neither end of either span ever falls from one query to the next, so a key's readers are neighbours.
"""

import triton
import triton.language as tl

from .dsa import next_document
from .tiles import first_turn, kernel, offset


@triton.jit
def in_rows(base, row, rows, stride):
    """Where one of this batch row's `rows` begins."""
    return base + (offset(tl.program_id(1), rows) + row) * stride


@triton.jit
def load_visible(visible, query, queries):
    own = in_rows(visible, query, queries, 4)
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)


@triton.jit
def _store_visible(own, first_entry, seen, first_token, recent):
    tl.store(own, tl.cast(first_entry, tl.int32))
    tl.store(own + 1, tl.cast(seen, tl.int32))
    tl.store(own + 2, tl.cast(first_token, tl.int32))
    tl.store(own + 3, tl.cast(recent, tl.int32))


@kernel
def find_visible(visible, query_ends, key_ends, documents, queries, keys, entries, window, ratio):
    q_start, k_start, e_start = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for document in range(documents):
        q_end, k_end, _ = next_document(query_ends, key_ends, document, documents, q_start, k_start, queries, keys)
        for query in range(q_start + first_turn(q_start), q_end, tl.num_programs(0)):
            tokens = tl.maximum(query + 1 + k_end - q_end - k_start, 0)
            seen, recent = tl.minimum(tokens // ratio, entries - e_start), tl.minimum(tokens, window)
            _store_visible(in_rows(visible, query, queries, 4), e_start, seen, k_start + tokens - recent, recent)
        e_start = tl.minimum(e_start + (k_end - k_start) // ratio, entries)
        q_start, k_start = q_end, k_end
    for query in range(q_start + first_turn(q_start), queries, tl.num_programs(0)):  # padding
        _store_visible(in_rows(visible, query, queries, 4), e_start, 0, k_start, 0)


@triton.jit
def readers(spans, first, stop, start, end, halvings):
    """The queries in [first, stop) whose spans meet the rows [start, end), by bisection. Some may see nothing.

    `spans` is this batch row's `visible`, or 2 further on for the window. There are fewer than 2^halvings queries.
    """
    before, through = first, first
    for halving in range(halvings):
        step = 1 << (halvings - 1 - halving)
        last = spans + offset(tl.minimum(before + step, stop) - 1, 4)
        before = tl.where(tl.load(last) + tl.load(last + 1) <= start, tl.minimum(before + step, stop), before)
        last = spans + offset(tl.minimum(through + step, stop) - 1, 4)
        through = tl.where(tl.load(last) < end, tl.minimum(through + step, stop), through)
    return before, through


@triton.jit
def entry_slots(indices, top_k, entries):
    """How many slots a query has for entries, if it sees so many."""
    return entries if indices is None else tl.where(entries > 0, top_k, 0)


@triton.jit
def wanted_entries(indices, query, queries, top_k, slot, SLOTS: tl.constexpr):
    """What SLOTS of a query's slots name, counted from its document's first entry. They need not be visible."""
    i = tl.arange(0, SLOTS)
    if indices is None:
        wanted = slot + i
    else:
        wanted = tl.load(in_rows(indices, query, queries, top_k) + slot + i, i < tl.maximum(top_k - slot, 0), -1)
    return wanted


@triton.jit
def _rows_below(wanted, count, first):
    """first + wanted where 0 <= wanted < count, else 0: in arithmetic, since Ascend compares integers one by one."""
    wanted = tl.minimum(tl.maximum(wanted, -1), count)
    return tl.minimum(tl.minimum(wanted + 1, count - wanted), 1) * (first + wanted)


@kernel
def list_slots(
    rows, counts, visible, indices, queries, band, band_rows, slots, window_slots, top_k, SLOTS: tl.constexpr
):  # fmt: skip
    """For the staged kernels, which gather entries from a *bank*: a row of zeros, and then a batch row's entries.

    `rows` [batch, band_rows, slots] is 0 for an empty slot. So no gather needs a mask, which Ascend would drop, and no
    NaN can get in. The first `window_slots` are the window's, and the others name rows of the bank. `counts` tells
    where each query's filled slots end, in whole tiles. `visible` begins at the band's first query.
    """
    i = tl.arange(0, SLOTS)
    for t in range(tl.program_id(0), band_rows, tl.num_programs(0)):
        first_entry, seen, _, recent = load_visible(visible, t, queries)
        own = in_rows(rows, t, band_rows, slots)
        for j in range(0, window_slots, SLOTS):
            tl.store(own + j + i, _rows_below(j + i, recent, 1))
        for j in range(0, slots - window_slots, SLOTS):
            wanted = wanted_entries(indices, band + t, queries, top_k, j, SLOTS)
            tl.store(own + window_slots + j + i, _rows_below(wanted, seen, 1 + first_entry))
        count = window_slots + tl.cdiv(entry_slots(indices, top_k, seen), SLOTS) * SLOTS
        tl.store(in_rows(counts, t, band_rows, 1), tl.minimum(count, slots))
