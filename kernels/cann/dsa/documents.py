"""A call's documents as the vendor's layout TND wants them, worked out on the device so that nothing waits for it.

TND has one list of documents, which must account for every query and every key. So the batch rows are laid end to
end, and padded queries become documents with no keys. Documents with no query go first, and the first takes all the
unused keys: anywhere else, sparse_flash_mla gives them a tile of work, which lands on their neighbour's results.
Everything here is int32, since the AI Core sums and divides no int64, and cannot search.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.cann.operands import per_row
from hmops.kernels.counting import count_at_most
from hmops.kernels.transfer import upload
from hmops.reference.dsa.documents import MOST_KEY_TOKENS
from hmops.reference.grouped_matmul import group_ends

_PADDING_DOCUMENTS = 3  # in a launch: for the unused keys, and for the queries before and after its own documents
_UNLIMITED = 2**31
KEYS_TO_A_QUERY = 32  # in memory, roughly. A launch passes over its own queries and all the keys.


class Keys(NamedTuple):
    """A launch's entries or window. `source` has the row of ours at each of the vendor's, unless they are the same."""

    bounds: Tensor
    source: Tensor | None = None

    @classmethod
    def compacted(cls, starts: Tensor, counts: Tensor, rows: int) -> "Keys":
        """The first document, which is empty, gets as many keys as the others leave over."""
        if not rows:  # the call has no keys of this kind, so every count is zero
            return cls(F.pad(counts, (1, 0)))
        bounds = _bounds_of(torch.cat([rows - counts.sum(0, keepdim=True, dtype=torch.int32), counts[1:]]))
        shifts = (starts - bounds[:-1])[count_at_most(bounds[1:], rows)]
        return cls(bounds, (torch.arange(rows, dtype=torch.int32, device=starts.device) + shifts).long())

    def arranged(self, keys: Tensor) -> Tensor:
        return keys if self.source is None else keys.index_select(0, self.source)

    def restored(self, gradient: Tensor) -> Tensor:
        """The transpose of `arranged`. An unused key gets zeros, whatever the vendor has left in its place."""
        if self.source is None:
            return gradient
        rows = len(self.source)
        places = torch.arange(rows, dtype=torch.int32, device=gradient.device)
        ours = self.source.where(places >= self.bounds[1], rows)
        places = places.new_full((rows + 1,), -1).scatter(0, ours, places)[:rows]
        return gradient.index_select(0, places.clamp(min=0)).masked_fill_(per_row(places < 0, gradient), 0)


class Launch(NamedTuple):
    """The queries of one call of a vendor's op, and its documents. It is given all the keys, in its own order.

    The bounds start with 0, and the queries' count from the first of `queries`. A document's entries stand for
    `ratio` tokens each, after which come `remainders` more.
    """

    queries: slice
    query_bounds: Tensor
    entries: Keys
    window: Keys
    remainders: Tensor


class Results(NamedTuple):
    """What a launch gives: tensors with a row for each of its queries, and terms of sums over all the launches."""

    per_query: Sequence[Tensor]
    summed: Sequence[Tensor] = ()


@dataclass(frozen=True)
class _Table:
    """A row for each document. `entry_tokens` counts the key tokens that its entries and its remainder stand for."""

    query_start: Tensor
    query_end: Tensor
    entry_start: Tensor
    entry_tokens: Tensor
    window_start: Tensor
    window_tokens: Tensor

    def query_counts(self) -> Tensor:
        return self.query_end - self.query_start


class Documents:
    """Whatever the lengths hold, no document reaches outside the keys.

    For each query of the flattened batch, `visible` counts the entries that it sees, which begin at row `first_entry`
    of the flattened entries. `has_keys` is False if it sees neither an entry nor a token of the window.
    """

    def __init__(
        self,
        query: Tensor,
        entries: Tensor | None,
        window: Tensor | None,
        query_lengths: Tensor | None,
        key_lengths: Tensor | None,
        ratio: int,
    ) -> None:
        batch, queries = query.shape[:2]
        entry_rows, window_rows = (0 if keys is None else keys.shape[1] for keys in (entries, window))
        self.ratio, self.queries = ratio, batch * queries
        self._entry_rows, self._window_rows = batch * entry_rows, batch * window_rows
        self._all_have_keys = query_lengths is None and (window is not None or ratio == 1)
        self._uses_every_key = query_lengths is None and max(entry_rows * ratio, window_rows) <= queries
        table = self._table = _table_of(query, entry_rows, window_rows, query_lengths, key_lengths, ratio)

        document = self._document = count_at_most(table.query_end, self.queries)
        positions = torch.arange(1, self.queries + 1, dtype=torch.int32, device=query.device)
        later_queries = table.query_end[document] - positions
        self.visible = (table.entry_tokens[document] - later_queries).clamp(min=0) // ratio
        self.first_entry = table.entry_start[document]
        self.has_keys = (self.visible > 0) | (table.window_tokens[document] > later_queries)

    def run(
        self, call: Callable[[Launch], Results], most_queries: int = _UNLIMITED, most_documents: int = _UNLIMITED
    ) -> Results:
        """Make as many launches as the vendor's limits need, and join their results. A query with no key gets zeros."""
        if self.queries <= most_queries and len(self._table.query_end) + _PADDING_DOCUMENTS <= most_documents:
            results = call(self._launch(slice(0, self.queries), None))
            for tensor in () if self._all_have_keys else results.per_query:
                tensor.masked_fill_(~per_row(self.has_keys, tensor), 0)
            return results
        wholes: list[Tensor] = []
        sums: list[Tensor] = []
        for launch, (first, last) in self._launches(most_queries, most_documents):
            per_query, summed = call(launch)
            wholes = wholes or [part.new_zeros(self.queries, *part.shape[1:]) for part in per_query]
            sums = sums or [torch.zeros_like(term, dtype=torch.float32) for term in summed]
            document = self._document[launch.queries]
            is_served = self.has_keys[launch.queries] & (document >= first) & (document <= last)
            for whole, part in zip(wholes, per_query, strict=True):
                whole[launch.queries] = part.where(per_row(is_served, part), whole[launch.queries])
            for total, term in zip(sums, summed, strict=True):
                total.add_(term)
        return Results(wholes, sums)

    def _launches(self, most_queries: int, most_documents: int) -> Iterator[tuple[Launch, tuple[Tensor, Tensor]]]:
        """Each launch, with the first and the last document that it serves.

        The host does not know where a document lies. So a list that is too long is cut either into runs of documents,
        each launched over all the queries, or into runs of so few queries that they cannot meet too many documents.
        """
        count, device = len(self._table.query_end), self._document.device
        room = min(count, most_documents - _PADDING_DOCUMENTS)
        cuts_queries = count > room and KEYS_TO_A_QUERY * count > self.queries
        step = min(room if cuts_queries else self.queries, most_queries)
        first_documents = [0] if cuts_queries else range(0, count, room)
        for start, first in itertools.product(range(0, self.queries, step), first_documents):
            queries = slice(start, min(start + step, self.queries))
            if cuts_queries:
                documents = self._document[queries]
            else:
                documents = torch.arange(first, min(first + room, count), device=device)
            yield self._launch(queries, documents), (documents[0], documents[-1])

    def _launch(self, queries: slice, documents: Tensor | None) -> Launch:
        """`documents` rise, and one that is named again is empty the second time. None is all, with all the queries."""
        table = self._table
        if documents is None:
            query_counts, entry_tokens, window_tokens = table.query_counts(), table.entry_tokens, table.window_tokens
            entry_start, window_start = table.entry_start, table.window_start
        else:
            ends = table.query_end[documents]
            bounds = torch.cat([table.query_start[documents[:1]], ends]).clamp(queries.start, queries.stop)
            # The queries before and after these documents become two more, which have no keys.
            query_counts = F.pad(F.pad(bounds, (1, 0), value=queries.start), (0, 1), value=queries.stop).diff()
            # The mask is aligned at a document's end, so one that goes on after these queries loses as many key tokens.
            cut = (ends - queries.stop).clamp(min=0)
            entry_tokens, window_tokens = (
                F.pad((tokens[documents] - cut).clamp(min=0), (1, 1))
                for tokens in (table.entry_tokens, table.window_tokens)
            )
            entry_start, window_start = (
                F.pad(start[documents], (1, 1)) for start in (table.entry_start, table.window_start)
            )
        if documents is None and self._uses_every_key:
            entries, window = (Keys(_bounds_of(counts)) for counts in (entry_tokens // self.ratio, window_tokens))
        else:
            query_counts, entry_tokens, window_tokens, entry_start, window_start = _with_the_empty_ones_first(
                query_counts, entry_tokens, window_tokens, entry_start, window_start
            )
            entries = Keys.compacted(entry_start, entry_tokens // self.ratio, self._entry_rows)
            window = Keys.compacted(window_start, window_tokens, self._window_rows)
        remainders = entry_tokens - entry_tokens // self.ratio * self.ratio
        return Launch(queries, _bounds_of(query_counts), entries, window, remainders)


def _with_the_empty_ones_first(query_counts: Tensor, *others: Tensor) -> list[Tensor]:
    """Moves the documents with no query to the front, zeroes them, and adds one more there."""
    has_queries = (query_counts > 0).int()
    later = has_queries.sum(dtype=torch.int32) - has_queries.cumsum(0, dtype=torch.int32)
    place = ((len(has_queries) - later) * has_queries).long()
    zeros = query_counts.new_zeros(len(has_queries) + 1)
    return [zeros.scatter(0, place, column * has_queries) for column in (query_counts, *others)]


def _bounds_of(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _table_of(
    query: Tensor,
    entry_rows: int,
    window_rows: int,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
) -> _Table:
    batch, queries = query.shape[:2]
    if query_lengths is None or key_lengths is None:
        query_ends = key_ends = torch.full((batch, 1), queries, device=query.device)
    else:
        query_ends = upload(group_ends(query_lengths, 0, queries), query.device)
        key_ends = upload(group_ends(key_lengths, 0, window_rows or MOST_KEY_TOKENS), query.device)
        # One more document has each row's padding.
        query_ends, key_ends = F.pad(query_ends, (0, 1), value=queries), torch.cat([key_ends, key_ends[:, -1:]], 1)
    query_bounds, key_bounds = F.pad(query_ends, (1, 0)).int(), F.pad(key_ends, (1, 0))
    tokens = key_bounds.diff().clamp(max=max(window_rows, (entry_rows + 1) * ratio)).int()
    entry_bounds = F.pad(group_ends(tokens // ratio, 1, entry_rows), (1, 0)).int()
    remainders = tokens - tokens // ratio * ratio
    window_bounds = key_bounds.clamp(max=window_rows).int()
    row = torch.arange(batch, dtype=torch.int32, device=query.device).unsqueeze(1)
    return _Table(
        query_start=(query_bounds[:, :-1] + row * queries).flatten(),
        query_end=(query_bounds[:, 1:] + row * queries).flatten(),
        entry_start=(entry_bounds[:, :-1] + row * entry_rows).flatten(),
        entry_tokens=(entry_bounds.diff() * ratio + remainders).flatten(),
        window_start=(window_bounds[:, :-1] + row * window_rows).flatten(),
        window_tokens=window_bounds.diff().flatten(),
    )
