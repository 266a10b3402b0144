"""The documents that are packed into each batch row, and which keys each of their queries sees."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.grouped_matmul import group_ends

MOST_KEY_TOKENS = 2**40  # bounds unchecked lengths, where no tensor has a row for each key token


class Document(NamedTuple):
    """One document, on the host. Its first query and its first key token are counted within its batch row."""

    batch_row: int
    first_query: int
    queries: int
    first_key: int
    key_tokens: int

    @property
    def query_offset(self) -> int:
        """The key tokens before its first query: a cache, or what earlier ranks hold. Query i is token offset + i.

        If it is negative, the first queries see nothing.
        """
        return self.key_tokens - self.queries


class Visible(NamedTuple):
    """For each query [batch, queries], the key tokens and the entries that it sees, within its batch row."""

    first_token: Tensor
    tokens: Tensor
    first_entry: Tensor
    entries: Tensor


class Documents(NamedTuple):
    """The running ends [batch, documents] of the queries and of the key tokens. What follows the last is padding."""

    query_ends: Tensor
    key_ends: Tensor
    queries: int  # of a batch row, with its padding

    @classmethod
    def of(
        cls,
        query_lengths: Tensor | None,
        key_lengths: Tensor | None,
        shape: tuple[int, ...],
        key_tokens: int,
        device: torch.device | str,
    ) -> "Documents":
        """Whatever the lengths hold, the ends rise and stay within the queries' `shape` and within `key_tokens`.

        `shape` is [batch, queries]. Absent lengths stand for one document that fills each batch row.
        """

        def ends(lengths: Tensor | None, count: int) -> Tensor:
            if lengths is None:
                return torch.full((*shape[:-1], 1), count, device=device)
            return group_ends(lengths.to(device), 0, count)

        return cls(ends(query_lengths, shape[-1]), ends(key_lengths, key_tokens), shape[-1])

    @property
    def query_offsets(self) -> Tensor:
        """Each one's `Document.query_offset`."""
        return _sizes(self.key_ends) - _sizes(self.query_ends)

    def entry_starts(self, ratio: int) -> Tensor:
        """Each document's first entry, and then the end of the last one's. An incomplete group gives no entry."""
        return F.pad((_sizes(self.key_ends) // ratio).cumsum(-1), (1, 0))

    def visible(self, ratio: int, entry_rows: int) -> Visible:
        """A query sees the key tokens up to its own, and the entries that they complete, within `entry_rows`."""
        document = document_of_each(self.query_ends, self.queries)
        first_query, first_token = (
            F.pad(ends, (1, 0)).gather(-1, document) for ends in (self.query_ends, self.key_ends)
        )
        offset = F.pad(self.query_offsets, (0, 1)).gather(-1, document)
        position = offset + torch.arange(self.queries, device=document.device) - first_query
        tokens = (position + 1).clamp(min=0).where(document < self.query_ends.shape[-1], 0)
        first_entry = self.entry_starts(ratio).clamp(max=entry_rows).gather(-1, document)
        return Visible(first_token, tokens, first_entry, (tokens // ratio).minimum(entry_rows - first_entry))

    def listed(self) -> list[Document]:
        """Read on the host. Each batch row's padding is one more document, which has no keys."""
        documents = []
        rows = zip(self.query_ends.tolist(), self.key_ends.tolist(), strict=True)
        for batch_row, (query_ends, key_ends) in enumerate(rows):
            first_query = first_key = 0
            for query_end, key_end in zip(query_ends, key_ends, strict=True):
                documents.append(
                    Document(batch_row, first_query, query_end - first_query, first_key, key_end - first_key)
                )
                first_query, first_key = query_end, key_end
            documents.append(Document(batch_row, first_query, self.queries - first_query, first_key, 0))
        return documents


def most_key_tokens(queries: int, key_lengths: Tensor | None, window_kv: Tensor | None = None) -> int:
    """Of a batch row of the ops that read entries. With no lengths, the key tokens are the queries."""
    if key_lengths is None:
        return queries
    return MOST_KEY_TOKENS if window_kv is None else window_kv.shape[-3]


def document_of_each(ends: Tensor, count: int) -> Tensor:
    """The document of each of `count` rows. Padding falls in one more."""
    rows = torch.arange(count, device=ends.device).expand(*ends.shape[:-1], count)
    return torch.searchsorted(ends.contiguous(), rows.contiguous(), right=True)


def _sizes(ends: Tensor) -> Tensor:
    return F.pad(ends, (1, 0)).diff(dim=-1)
