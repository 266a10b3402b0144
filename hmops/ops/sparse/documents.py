"""What follows from the sparse ops' lengths: the rows that keys need, which are padding, and the pairs that meet."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_range, check_shape, holds
from hmops.kernels.interface import Spec
from hmops.ops.index_lists import check_ends
from hmops.reference.key_slots import MOST_KEY_TOKENS, spans_of

LENGTHS = ("actual_seq_qlen", "actual_seq_kvlen")
MOST_RATIO = 2**16


def owned_entries(ends: Sequence[int], ratio: int) -> int:
    return sum((end - start) // ratio for start, end in itertools.pairwise([0, *ends]))


def check_shapes(query: Spec, entries: str, call: dict[str, Any]) -> None:
    """`entries` names the argument that holds them."""
    query_ends, key_ends = map(call.get, LENGTHS)
    check_range("compress_ratio", call["compress_ratio"], 1, MOST_RATIO)
    if (query_ends is None) != (key_ends is None):
        raise ValueError("only one of actual_seq_qlen and actual_seq_kvlen is None, expected both or neither")
    if query_ends is None:
        tokens = query.shape[-3]
        for name, needed in ((entries, tokens // call["compress_ratio"]), ("window_kv", tokens)):
            if call.get(name) is not None and not holds(call[name].shape[-3] >= needed):
                raise ValueError(f"{name} has {call[name].shape[-3]} rows, expected {needed} for {tokens} tokens")
        return
    check_shape("actual_seq_qlen", query_ends, *query.shape[:-3], "documents")
    for name in LENGTHS:
        check_shape(name, call[name], *query_ends.shape)
        check_dtype(name, call[name], *INTEGERS)


def check_values(query: Tensor, entries: str, call: dict[str, Any]) -> None:
    if call["actual_seq_qlen"] is None:
        return
    bank, window = call[entries], call.get("window_kv")
    for query_ends, key_ends in zip(*(call[name].tolist() for name in LENGTHS), strict=True):
        check_ends("actual_seq_qlen", query_ends, query.shape[1])
        check_ends("actual_seq_kvlen", key_ends, MOST_KEY_TOKENS if window is None else window.shape[1])
        if bank is not None and (needed := owned_entries(key_ends, call["compress_ratio"])) > bank.shape[1]:
            raise ValueError(f"{entries} has {bank.shape[1]} rows, expected the {needed} that actual_seq_kvlen owns")


def padding(query: Tensor, entries: str, call: dict[str, Any]) -> dict[str, Tensor]:
    """The queries that see no key, and the entries and the window's tokens that no query sees."""
    entry_rows, window_rows = (0 if call.get(name) is None else call[name].shape[1] for name in (entries, "window_kv"))
    shell = torch.empty((*query.shape[:2], 0, 0), device="cpu")
    spans = spans_of(shell, entry_rows, MOST_KEY_TOKENS, call[LENGTHS[0]], call[LENGTHS[1]], call["compress_ratio"])
    recent = spans.tokens.clamp(max=call.get("sliding_window") or 0)

    def unseen(first: Tensor, count: Tensor, rows: int) -> Tensor:
        first, edges = first.where(count > 0, 0), first.new_zeros(len(first), rows + 1)
        return edges.scatter_add(-1, first, count.sign()).scatter_add(-1, first + count, -count.sign()).cumsum(-1) == 0

    return {
        "q": spans.entries + recent == 0,
        "e": unseen(spans.first_entry, spans.entries, entry_rows)[:, :-1],
        "w": unseen(spans.tokens_end - recent, recent, window_rows)[:, :-1],
    }


def pairs(query: Spec, ratio: int, most: int | None, call: dict[str, Any]) -> int:
    """Of a query and an entry, if each takes up to `most` of those that it sees. Unknown lengths are one document."""

    def up_to(tokens: int) -> int:  # in arithmetic that also serves symbolic sizes
        last = tokens // ratio if most is None else torch.sym_min(tokens // ratio, most)
        return ratio * last * (last - 1) // 2 + last * (tokens - last * ratio + 1)

    if any(call[name] is None for name in LENGTHS):
        return query.shape[0] * up_to(query.shape[1])
    queries, keys = (call[name].diff(prepend=call[name][:, :1] * 0).flatten().tolist() for name in LENGTHS)
    return sum(up_to(k) - up_to(max(k - q, 0)) for q, k in zip(queries, keys, strict=True))
