# mypy: allow-untyped-defs
"""Where heads are few and keys contiguous, a fused kernel's tile has the heads of QUERIES neighbouring queries.

They share each tile of keys, and a mask gives each query its own. A second launch, one query at a time, serves each
query that has a head still marked in `unfinished` [batch, queries, N]. The mark stays if the query's neighbours are too
few to fill a tile, or have their keys far off, in another document. It also stays if the head's result is not finite,
which may be 0 × NaN from a key that it does not see.
"""

import triton
import triton.language as tl

from .fused import head_tile, real_heads
from .numerics import INFINITY
from .slots import in_rows, load_visible


@triton.jit
def query_tile(visible, queries, N: tl.constexpr, HEADS: tl.constexpr, QUERIES: tl.constexpr):
    """This program's `head_tile`, the spans of keys that it reads, and whether those serve its queries."""
    if QUERIES == 1:
        t, own, h, real = head_tile(tl.program_id(0), queries, N, HEADS)
        sees, is_served = load_visible(visible, t, queries), True
    else:
        t, h = tl.program_id(0) * QUERIES, tl.arange(0, HEADS)
        own, real = in_rows(0, t, queries, N), real_heads(h, 0, QUERIES * N, HEADS)
        first_entry, _, first_token, _ = load_visible(visible, t, queries)
        last_first_entry, seen, last_first_token, recent = load_visible(visible, t + QUERIES - 1, queries)
        is_served = (last_first_entry == first_entry) & (last_first_token - first_token < QUERIES)
        tokens = last_first_token + recent - first_token
        sees = first_entry, tl.where(is_served, seen, 0), first_token, tl.where(is_served, tokens, 0)
    return t, own, h, real, sees, is_served


@triton.jit
def seen_by_heads(visible, t, queries, h, real, rows, live, in_window, N: tl.constexpr, QUERIES: tl.constexpr):
    """Which heads of the tile see which of the `live` keys at `rows`."""
    seen = live[None, :]
    if QUERIES > 1:
        spans = in_rows(visible, t, queries, 4) + tl.where(in_window, 2, 0) + h // N * 4
        place = rows.to(tl.int32)[None, :] - tl.load(spans, real, 0)[:, None]
        seen = (place >= 0) & (place < tl.load(spans + 1, real, 0)[:, None])
    return seen


@triton.jit
def mark_unfinished(unfinished, real, is_served, magnitudes):
    tl.store(unfinished, ~((magnitudes < INFINITY) & is_served), real)


@triton.jit
def is_finished(unfinished, real):
    return tl.max(tl.load(unfinished, real, 0)) == 0
