"""Cutting the queries into chunks, so that no array holds a number for every query and key."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hmops.reference.dsa.documents import Document
from hmops.reference.stages import piece_from

CHUNK_ELEMENTS = 1 << 20  # of one of a chunk's arrays; a handful are alive at once


def query_chunks(
    documents: Sequence[Document], row_length: int, elements: Callable[[int], int], at_least: int = 0
) -> Iterator[tuple[slice, int]]:
    """Each chunk's queries, counted through all batch rows, and the most key tokens that one of them sees.

    Short documents share a chunk, and long ones are cut.

    Args:
        documents: Consecutive ones.
        row_length: The queries of a batch row.
        elements: The memory that a query needs, given how many key tokens the chunk's queries see at most.
        at_least: Lets a chunk take so many elements, if that is more than `CHUNK_ELEMENTS`.
    """
    budget = max(CHUNK_ELEMENTS, at_least)
    start = stop = documents[0].batch_row * row_length + documents[0].first_query
    seen = 0
    for document in documents:
        first = stop
        while stop < first + document.queries:
            height = max(1, budget // max(1, elements(max(seen, document.key_tokens))))
            if stop - start >= height:
                with piece_from(start):
                    yield slice(start, stop), seen
                start, seen = stop, 0
                continue
            stop = min(start + height, first + document.queries)
            seen = max(seen, document.query_offset + stop - first)
    with piece_from(start):
        yield slice(start, stop), seen


class Collected:
    """A result with a row for each query, put together from the chunks.

    Kept apart between large freed arrays, the parts would fragment the heap to several times their size. So they are
    copied into one tensor, unless autograd would then copy all of its gradient for each.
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

    def whole(self) -> Tensor:
        """With the leading axes of the query."""
        tensor = self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts)
        return tensor.reshape(*self._shape, *tensor.shape[1:])
