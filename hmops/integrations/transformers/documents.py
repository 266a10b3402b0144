"""Where a batch's padding and packed documents lie, in O(S) memory.

The ops want each row's real tokens first and its padding as an unused tail. That is *front order*; the caller's is
*column order*. Values that can be read only save work. All counting is in int32, which Ascend keeps on its AI Core.
"""

import copy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.integrations.transformers.values import can_read, largest, may_hold, refuse, surely_holds, to_device
from hmops.nn._document_span import DocumentSpan
from hmops.ops.token_rows import count_up_to, rows_at, running_count
from hmops.reference.sizes import smaller

Movable = TypeVar("Movable", "Padding", "Documents")


def text_positions(position_ids: Tensor | None) -> Tensor | None:
    """A multimodal model has three axes for images, which do not rise, and may have the text's before them."""
    if position_ids is None or position_ids.ndim <= 2:
        return position_ids
    return position_ids[0] if position_ids.shape[0] == 4 else None


def refuse_restarts(batch: int, position_ids: Tensor | None, offsets: Tensor | None, reason: str) -> None:
    """For a call whose padding is unknown. Its positions may hold anything, but a row counts 0, 1 only once."""
    message = f"packed documents would see each other, because {reason}"
    if offsets is not None and offsets.shape[0] > batch + 1:
        raise ValueError(message)
    if (positions := text_positions(position_ids)) is not None and positions.shape[-1] > 3:
        is_packed = ((positions[..., :-1] == 0) & (positions[..., 1:] == 1)).sum(-1) > 1
        if (is_refused := refuse(is_packed, message)) is not None:
            torch._assert_async(~is_refused, message)  # such a call runs the stock code, which waits anyway


class Padding:
    """Which of [B, S] tokens are real, and the way between the two orders."""

    def __init__(self, mask: Tensor | None, shape: tuple[int, int], device: torch.device) -> None:
        self.columns = count_up_to(shape[1], device).expand(shape)
        self.real = torch.ones(shape, dtype=torch.bool, device=device) if mask is None else mask != 0
        self.counts = F.pad(running_count(self.real), (1, 0))  # of the real tokens before each column, and of all
        self.may_exist = mask is not None and may_hold(~self.real)
        self.targets: Tensor | None = None  # each column's place in front order, unless the orders are the same
        self.sources: Tensor | None = None
        self.most_trailing = largest(self.trailing, bound=shape[1]) if self.may_exist else 0
        before = self.counts[:, :-1]
        if self.may_exist and may_hold(self.real & (before != self.columns)):
            self.targets = before.where(self.real, self.total + self.columns - before)
            self.sources = torch.zeros_like(self.targets).scatter_add(-1, self.targets, self.columns)

    @property
    def total(self) -> Tensor:
        """[B, 1]: each row's count of real tokens."""
        return self.counts[:, -1:]

    @property
    def trailing(self) -> Tensor:
        """[B, 1]: how many columns follow each row's last real token."""
        return (self.counts[:, :-1] == self.total).sum(-1, keepdim=True, dtype=torch.int32)

    @property
    def real_in_front(self) -> Tensor:
        return self.columns < self.total

    def to_front(self, values: Tensor) -> Tensor:
        return values if self.sources is None else rows_at(values, self.sources)

    def to_columns(self, values: Tensor) -> Tensor:
        return values if self.targets is None else rows_at(values, self.targets)


class Documents:
    """The documents of one call. These are no dataclasses, which FSDP would take apart and cast.

    Attributes:
        past: How many columns a cache holds before this call's.
        queries: The padding of this call's tokens.
        keys: The padding of those and of the cached ones.
        numbers: [B, S], each column's document within its row. Padding goes with the document before it.
        ends: [B, documents], the running ends in front order. Unused documents are empty.
        positions: [B, S], each real token's place in its document, cached tokens included.
        may_be_packed: False if every row is known to be one document.
        is_packed: True if some row is known to hold several.
        may_have_holes, has_holes: The same for padding within a document, in a call that continues no cache.
        is_refused: On an NPU, whether a check has failed: see `refuse`.
        span, first_column: Under context parallelism, the columns that this rank's queries are: see `SpanDocuments`.
    """

    span: DocumentSpan | None = None
    first_column = 0

    def __init__(
        self, tokens: Tensor, past: int, mask: Tensor | None, position_ids: Tensor | None, offsets: Tensor | None
    ) -> None:
        """`tokens` is [B, S, ...] and `mask` [B, past + S]. `offsets` mark documents, or else `position_ids` do."""
        batch, length = tokens.shape[:2]
        position_ids = text_positions(position_ids)
        marks = position_ids if offsets is None else offsets
        given = [tensor for tensor in (mask, marks) if tensor is not None]
        # What is all on the host is worked out there, where it can be read.
        device = given[0].device if given and all(t.is_cpu and can_read(t) for t in given) else tokens.device
        mask = None if mask is None else to_device(mask, device)

        self.past = past
        self.is_refused: Tensor | None = None
        self.keys = self.queries = Padding(mask, (batch, past + length), device)
        if past:
            self.queries = Padding(None if mask is None else mask[:, past:], (batch, length), device)

        starts, most = None, 1
        if offsets is not None:
            starts, most = self._starts_at_offsets(offsets), smaller(offsets.shape[0] - 1, length)
        elif position_ids is not None:
            starts = self._starts_at_restarts(to_device(position_ids, device).expand(batch, length))
            most = 1 + largest((position_ids[..., 1:] <= position_ids[..., :-1]).sum(-1), bound=length - 1)
        self._number(starts, most)
        self.may_have_holes = self.queries.targets is not None and not past and may_hold(self.after_holes)
        self.has_holes = self.may_have_holes and surely_holds(self.after_holes)

    def _starts_at_restarts(self, position_ids: Tensor) -> Tensor:
        """In front order, the tokens whose position does not rise."""
        positions, real = self.queries.to_front(position_ids), self.queries.real_in_front[:, 1:]
        later, earlier = positions[:, 1:], positions[:, :-1]
        falls, repeats = (later < earlier) & real, (later == earlier) & real
        # A document of one token repeats the first position. Positions such as n // 4 repeat later ones too.
        is_coarse = (repeats & (later > positions[:, :1])).any(-1, keepdim=True) & ~falls.any(-1, keepdim=True)
        return F.pad(falls | (repeats & ~is_coarse), (1, 0))

    def _starts_at_offsets(self, offsets: Tensor) -> Tensor:
        """In front order. The offsets run through the flattened batch, and count all columns or the real ones."""
        if offsets.ndim != 1 or offsets.shape[0] < 2 or offsets.is_floating_point():
            raise ValueError(f"cu_seq_lens_q is {list(offsets.shape)} of {offsets.dtype}, expected 2 or more integers")
        padding = self.queries
        size, device = padding.real.numel(), padding.real.device
        offsets = to_device(offsets, device).int()
        reals_through = running_count(padding.real.flatten())
        counts_reals = offsets[-1] == reals_through[-1]
        places = (reals_through - 1).where(counts_reals, count_up_to(size, device)).clamp(min=0)
        marks = offsets.new_zeros(size + 1).scatter_add(0, offsets.clamp(0, size), torch.ones_like(offsets))
        numbers = padding.to_front(running_count(marks).index_select(0, places).view_as(padding.real))

        row_sizes = padding.total[:, 0].where(counts_reals, padding.real.shape[1])
        row_is_cut = marks.index_select(0, running_count(row_sizes)) == 0
        self.refuse(
            (offsets[0] != 0) | (offsets[1:] < offsets[:-1]).any() | row_is_cut.any() | (offsets[-1] > row_sizes.sum()),
            "cu_seq_lens_q does not fit the batch: expected offsets that rise from 0 to its count of positions or of "
            "real tokens, with one at the end of every row",
        )
        return F.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0)) & padding.real_in_front

    def _number(self, starts: Tensor | None, most: int) -> None:
        """`starts` marks the first token of each document but a row's first, and a row has at most `most`."""
        self.positions = (self.keys.counts[:, self.past + 1 :] - 1).clamp(min=0)
        self.numbers, self.ends = torch.zeros_like(self.positions), self.queries.total
        self.is_packed = starts is not None and surely_holds(starts)
        self.may_be_packed = False
        if starts is None or most == 1 or not may_hold(starts):
            return
        self.may_be_packed = True
        numbers = running_count(self.queries.to_columns(starts))
        most = 1 + largest(numbers[:, -1], bound=most - 1)
        self.numbers = numbers.clamp(max=most - 1)
        sizes = numbers.new_zeros(numbers.shape[0], most).scatter_add(-1, self.numbers, self.queries.real.int())
        self.ends = running_count(sizes)
        self.positions = (self.positions - (self.ends - sizes).gather(-1, self.numbers)).clamp(min=0)

    @property
    def lengths(self) -> tuple[Tensor, Tensor]:
        """The queries' ends and the keys', as the ops take them. A cache holds one document for each row."""
        return (self.queries.total, self.keys.total) if self.past else (self.ends, self.ends)

    @property
    def whole(self) -> "Documents":
        """Those of the batch as it was given."""
        return self

    def all_keys(self, keys: Tensor, dtype: torch.dtype) -> Tensor:
        """The whole batch's, from those of this rank's tokens, in column order. They cross ranks in `dtype`."""
        return keys

    def of_queries(self, values: Tensor) -> Tensor:
        """This rank's part of the whole batch's `values` [B, S], both in front order."""
        return values

    @property
    def packed_rows(self) -> Tensor:
        return self.numbers[:, -1] > 0

    @property
    def after_holes(self) -> Tensor:
        """The real tokens that follow padding within their own document."""
        real = self.queries.real
        return real[:, 1:] & ~real[:, :-1] & (self.positions[:, 1:] > 0)

    def sum_by_document(self, values: Tensor) -> Tensor:
        """[B, S] with each value replaced by its document's sum."""
        sums = torch.zeros_like(self.ends, dtype=values.dtype).scatter_add(-1, self.numbers, values)
        return sums.gather(-1, self.numbers)

    def refuse(self, fault: Tensor, message: str) -> None:
        if (is_refused := refuse(fault, message)) is not None:
            self.is_refused = is_refused if self.is_refused is None else self.is_refused | is_refused

    def refuse_packing(self, reason: str) -> None:
        message = f"packed documents would see each other, because {reason}"
        if self.is_packed:
            raise ValueError(message)
        if self.may_be_packed:
            self.refuse(self.packed_rows, message)

    def on(self, device: torch.device) -> "Documents":
        return self if self.ends.device == device else _moved(self, device)


def _moved(source: Movable, device: torch.device) -> Movable:
    moved: Any = copy.copy(source)
    for name, value in vars(source).items():
        if isinstance(value, Tensor):
            setattr(moved, name, to_device(value.contiguous(), device))
        elif isinstance(value, Padding):
            setattr(moved, name, _moved(value, device))
    return moved
