"""What follows from the lengths: whether they fit the tensors, which rows are padding, and how many pairs meet."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_range, check_shape, holds
from hmops.kernels.interface import Spec
from hmops.kernels.transfer import upload
from hmops.ops.dsa.exporting import is_known
from hmops.ops.index_lists import check_ends
from hmops.reference.dsa.documents import MOST_KEY_TOKENS, Documents
from hmops.reference.sizes import larger, smaller

SPARSE_LENGTHS = ("actual_seq_qlen", "actual_seq_kvlen")
MOST_RATIO = 2**16


def owned_entries(ends: Sequence[int], ratio: int) -> int:
    return sum((end - start) // ratio for start, end in itertools.pairwise([0, *ends]))


def check_length_shapes(batch: Sequence[int], **lengths: Spec | None) -> None:
    """All describe as many documents. Absent lengths stand for one."""
    documents: Any = 1 if any(spec is None for spec in lengths.values()) else "documents"
    for name, spec in lengths.items():
        if spec is not None:
            check_shape(name, spec, *batch, documents)
            check_dtype(name, spec, *INTEGERS)
            documents = spec.shape[-1]


def check_lengths(name: str, lengths: Tensor | None, rows: int) -> None:
    for ends in () if lengths is None else lengths.tolist():
        check_ends(name, ends, rows)


def check_sparse_length_shapes(
    query: Spec, query_lengths: Spec | None, key_lengths: Spec | None, ratio: int, name: str, entries: Spec | None
) -> None:
    """With no lengths, it is the shapes that must give `entries`, the argument called `name`, enough rows."""
    check_range("compress_ratio", ratio, 1, MOST_RATIO)
    if (query_lengths is None) != (key_lengths is None):
        raise ValueError("only one of actual_seq_qlen and actual_seq_kvlen is None, expected both or neither")
    check_length_shapes(query.shape[:-3], actual_seq_qlen=query_lengths, actual_seq_kvlen=key_lengths)
    if query_lengths is None:
        check_rows(name, entries, query.shape[-3], ratio)


def check_rows(name: str, keys: Spec | None, tokens: int, ratio: int) -> None:
    if keys is None:
        return
    # An export takes every length for at least 2, and would keep that in its assertion. The op checks when it runs.
    rows, needed = keys.shape[-3], tokens // ratio
    if is_known(rows < needed) if torch.compiler.is_exporting() else not holds(rows >= needed):
        raise ValueError(f"{name} has {rows} rows, expected {needed} for {tokens} tokens")


def check_sparse_lengths(
    query: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
    name: str,
    entries: Tensor | None,
    window_kv: Tensor | None = None,
) -> None:
    """`entries` is the argument called `name`."""
    check_lengths("actual_seq_qlen", query_lengths, query.shape[1])
    for ends in () if key_lengths is None else key_lengths.tolist():
        check_ends("actual_seq_kvlen", ends, MOST_KEY_TOKENS if window_kv is None else window_kv.shape[1])
        if entries is not None and (needed := owned_entries(ends, ratio)) > entries.shape[1]:
            raise ValueError(f"{name} has {entries.shape[1]} rows, expected the {needed} that actual_seq_kvlen owns")


def token_positions(tokens: Tensor, ends: Tensor | None) -> Tensor:
    """The place of each of `tokens` [B, S, ...] in its document. `ends` run through all batch rows."""
    batch, length = tokens.shape[:2]
    if ends is None:
        return torch.arange(length, device=tokens.device).expand(batch, length)
    count = batch * length
    ends = upload(ends, tokens.device).clamp(0, count)
    sizes = F.pad(ends, (1, 0)).diff().int()  # Ascend sums int64 on its slow AI CPU
    starts = sizes.new_zeros(count + 1).scatter_add(0, ends.long(), sizes).cumsum(0, dtype=torch.int32)
    return (torch.arange(count, device=tokens.device) - starts[:-1]).view(batch, length)


def padding(
    documents: Documents, ratio: int, entry_rows: int, window: int = 0, window_rows: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries that see no key, and the entries and the window's tokens that no query sees."""
    visible = documents.visible(ratio, entry_rows)
    recent = visible.tokens.clamp(max=window)
    return (
        visible.entries + recent == 0,
        _in_no_range(visible.first_entry, visible.entries, entry_rows),
        _in_no_range(visible.first_token + visible.tokens - recent, recent, window_rows),
    )


def _in_no_range(first: Tensor, count: Tensor, rows: int) -> Tensor:
    first, edges = first.where(count > 0, 0), first.new_zeros(len(first), rows + 1)
    ranges = edges.scatter_add(-1, first, count.sign()).scatter_add(-1, first + count, -count.sign()).cumsum(-1)
    return ranges[:, :-1] == 0


def count_pairs(
    query: Spec,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int = 1,
    most: int | None = None,
    key_tokens: int | None = None,
) -> int:
    """Of a query and an entry, if each query takes up to `most` of those that it sees.

    Where the lengths are absent or unknown, a batch row counts as one document of `key_tokens`, by default as many as
    its queries.
    """
    batch, queries = query.shape[:2]

    def up_to(tokens: int) -> int:  # in arithmetic that also serves symbolic sizes
        last = tokens // ratio if most is None else smaller(tokens // ratio, most)
        return ratio * last * (last - 1) // 2 + last * (tokens - last * ratio + 1)

    def of_document(queries: int, tokens: int) -> int:
        return up_to(tokens) - up_to(larger(tokens - queries, 0))

    if query_lengths is None and key_lengths is None:
        return batch * of_document(queries, queries if key_tokens is None else key_tokens)
    most_tokens = key_tokens if key_tokens is not None else queries if key_lengths is None else MOST_KEY_TOKENS
    documents = Documents.of(query_lengths, key_lengths, (batch, queries), most_tokens, "cpu")
    return sum(of_document(document.queries, document.key_tokens) for document in documents.listed())
