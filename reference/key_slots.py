"""Which keys each query of a sparse op reads, and a walk over the queries that keeps memory linear.

Tensors are [batch, tokens, heads, width], with lengths as in dsa.py. The keys of all batch rows form one *bank*, whose
row 0 is zeros. A query's *slots* are rows of the bank, and an empty one reads row 0, so that no NaN can get in.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa import document_ends, key_spans
from hmops.reference.grouped_matmul import group_ends
from hmops.reference.precision import wide
from hmops.reference.stages import piece_from, stage

MOST_KEY_TOKENS = 2**40  # bounds unchecked lengths, where no tensor has a row for each token
_PIECE_ELEMENTS = 1 << 21


def entry_starts(ends: Tensor, ratio: int) -> Tensor:
    """Each document's first entry, and then the end of the last one's."""
    return F.pad((F.pad(ends, (1, 0)).diff(dim=-1) // ratio).cumsum(-1), (1, 0))


def documents_of(ends: Tensor, count: int) -> Tensor:
    """The document of each of `count` rows. Padding falls in one more."""
    rows = torch.arange(count, device=ends.device).expand(*ends.shape[:-1], count)
    return torch.searchsorted(ends.contiguous(), rows.contiguous(), right=True)


class Spans(NamedTuple):
    """For each query: the entries that it sees, and the key tokens of its document that it has seen."""

    first_entry: Tensor
    entries: Tensor
    tokens_end: Tensor
    tokens: Tensor


def spans_of(
    query: Tensor, entries: int, tokens: int, query_lengths: Tensor | None, key_lengths: Tensor | None, ratio: int
) -> Spans:
    """They stay within `entries` and `tokens`, whatever the lengths hold."""
    query_ends = document_ends(query_lengths, query)
    key_ends = query_ends if key_lengths is None else group_ends(key_lengths.to(query.device), 0, tokens)
    first, stop = key_spans(query_ends, key_ends, query.shape[-3])
    start = entry_starts(key_ends, ratio).clamp(max=entries).gather(-1, documents_of(query_ends, query.shape[-3]))
    return Spans(start, ((stop - first) // ratio).minimum(entries - start), stop, stop - first)


def flat(tensor: Tensor, axes: int) -> Tensor:
    """All but the last `axes` axes as one."""
    return tensor.reshape(math.prod(tensor.shape[:-axes]), *tensor.shape[-axes:])


def joined(main: Tensor, rope: Tensor | None) -> Tensor:
    return main if rope is None else torch.cat([main, rope], -1)


def bank_of(*parts: Tensor | None) -> Tensor:
    keys = torch.cat([part for part in parts if part is not None], -3)
    return F.pad(flat(wide(keys), 1), (0, 0, 1, 0))


def marked(name: str, value: Tensor) -> Tensor:
    """A stage of some of the queries, which a replay shows as one batch row."""
    return stage(name, value, lambda piece: piece.unsqueeze(0))


class Piece(NamedTuple):
    """Some queries, counted through all batch rows, with their slots [queries, slots]."""

    queries: slice
    slots: Tensor

    @property
    def live(self) -> Tensor:
        """[queries, 1, slots]."""
        return (self.slots > 0).unsqueeze(1)

    def keys(self, bank: Tensor) -> Tensor:
        return bank.index_select(0, self.slots.flatten()).view(*self.slots.shape, bank.shape[1])

    def of(self, tensor: Tensor) -> Tensor:
        """Its part of a flat tensor, wide, and zero for a query with no key, which may hold NaN."""
        sees = self.live.any(-1).view(self.slots.shape[0], *[1] * (tensor.ndim - 1))
        return wide(tensor[self.queries]).where(sees, 0)

    def added_to(self, bank: Tensor, terms: Tensor) -> Tensor:
        return bank.index_add(0, self.slots.flatten(), terms.flatten(0, 1))


def pieces(
    query: Tensor,
    entries: Tensor | None,
    topk_indices: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
    cost: int,
    window_kv: Tensor | None = None,
    window: int | None = None,
) -> Iterator[Piece]:
    """The slots in `bank_of(entries, window_kv)`. A slot needs `cost` elements of memory."""
    entry_rows, window_rows = (0 if part is None else part.shape[-3] for part in (entries, window_kv))
    tokens = MOST_KEY_TOKENS if window_kv is None else window_rows
    spans = spans_of(query, entry_rows, tokens, query_lengths, key_lengths, ratio)
    batch, device = query.shape[:-3], query.device
    origin = 1 + (entry_rows + window_rows) * torch.arange(math.prod(batch), device=device).view(*batch, 1)
    spans = spans._replace(first_entry=spans.first_entry + origin, tokens_end=spans.tokens_end + origin + entry_rows)
    spans = Spans(*(field.reshape(field.numel(), 1) for field in spans))
    chosen = None if topk_indices is None else flat(topk_indices, 1)
    back = torch.arange(torch.sym_min(window or 0, window_rows), 0, -1, device=device)
    width = (entry_rows if chosen is None else chosen.shape[1]) + back.shape[0]

    def piece(queries: slice) -> Piece:
        first_entry, visible, tokens_end, seen = (field[queries] for field in spans)
        wanted = torch.arange(entry_rows, device=device) if chosen is None else chosen[queries].long()
        slots = (first_entry + wanted).where((wanted >= 0) & (wanted < visible), 0)
        return Piece(queries, torch.cat([slots, (tokens_end - back).where(back <= seen, 0)], 1))

    count, bank_size = spans.entries.shape[0], math.prod(batch) * (entry_rows + window_rows) * query.shape[-1]
    if not all(isinstance(size, int) for size in (count, bank_size, width * cost)):  # a loop would tie a graph to them
        yield piece(slice(None))
        return
    # A piece no smaller than the bank pays for the copy in `added_to`.
    step = max(1, max(_PIECE_ELEMENTS, bank_size) // max(1, width * cost))
    for start in range(0, max(count, 1), step):
        with piece_from(start):
            yield piece(slice(start, start + step))


class Whole:
    """Collects a result from the pieces.

    Kept apart between large freed arrays, they would fragment the heap to several times their size. So they are copied
    into one tensor, unless autograd would then copy all of its gradient for each.
    """

    def __init__(self, query: Tensor) -> None:
        self._shape, self._filled = query.shape[:-2], 0
        self._parts: list[Tensor] = []

    def append(self, part: Tensor) -> None:
        count = math.prod(self._shape)
        if part.requires_grad or not isinstance(count, int) or part.shape[0] == count:
            self._parts.append(part)
            return
        self._parts = self._parts or [part.new_empty(count, *part.shape[1:])]
        self._parts[0][self._filled : self._filled + part.shape[0]] = part
        self._filled += part.shape[0]

    def joined(self) -> Tensor:
        """With the leading axes of the query."""
        tensor = self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts)
        return tensor.reshape(*self._shape, *tensor.shape[1:])
