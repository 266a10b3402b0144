"""Which keys a call's queries read, as device/slots.py describes it. Fused and staged kernels start here."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hmops.kernels.triton.chips import floor_power, tile_count
from hmops.kernels.triton.device import slots as device
from hmops.kernels.triton.dsa.arguments import batch_grid, entry_arguments, longest_document
from hmops.kernels.triton.launch import launch

SLOTS = 64  # a query's count of slots is a multiple of this
_LOWEST_BAND, _USUAL_SLOTS = 256, 2048


class Listing(NamedTuple):
    """The slots of a band of queries: `rows` [batch, queries, slots] and `counts` [batch, queries]."""

    queries: range
    rows: Tensor
    counts: Tensor


class Slots(NamedTuple):
    """`window_slots` and `entry_slots` are the most that a query has, in whole tiles."""

    visible: Tensor
    indices: Tensor | None
    window_slots: int
    entry_slots: int

    @property
    def top_k(self) -> int:
        return 0 if self.indices is None else self.indices.shape[3]

    def visible_to(self, queries: range) -> Tensor:
        return self.visible[:, queries.start : queries.stop]

    def listed(self, queries: range) -> Listing:
        (batch, all_queries, _), slots = self.visible.shape, self.window_slots + self.entry_slots
        rows, counts = (
            self.visible.new_empty((batch, len(queries), slots)),
            self.visible.new_empty((batch, len(queries))),
        )
        grid = batch_grid(self.visible, len(queries))
        launch(
            device.list_slots, grid, rows, counts, self.visible_to(queries), self.indices,
            all_queries, queries.start, len(queries), slots, self.window_slots, self.top_k, SLOTS=SLOTS,
        )  # fmt: skip
        return Listing(queries, rows, counts)


def slots_of(
    query: Tensor,
    entries: Tensor | None,
    topk_indices: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
    window_kv: Tensor | None = None,
    sliding_window: int | None = None,
) -> Slots:
    entry_rows, longest = 0 if entries is None else entries.shape[1], longest_document(query, key_lengths)
    window = 0 if window_kv is None else max(1, min(sliding_window or 0, window_kv.shape[1], longest))
    visible = query.new_empty((*query.shape[:2], 4), dtype=torch.int32)
    documents = entry_arguments(query, entry_rows, query_lengths, key_lengths, ratio, window_kv)
    launch(device.find_visible, batch_grid(query, query.shape[1]), visible, window=window, **documents)
    if topk_indices is None:
        most_entries = 0 if entries is None else max(1, min(entry_rows, longest // ratio))
        return Slots(visible, None, whole_tiles(window), whole_tiles(most_entries))
    narrow = topk_indices if topk_indices.dtype == torch.int32 else topk_indices.clamp(-1, entry_rows).int()
    return Slots(visible, narrow.contiguous(), whole_tiles(window), whole_tiles(narrow.shape[3]))


def whole_tiles(count: int) -> int:
    return tile_count(count, SLOTS) * SLOTS


def runs(queries: range, height: int) -> Iterator[range]:
    return (queries[first : first + height] for first in range(0, len(queries), height))


def band_ranges(queries: int, slots: int, heads: int) -> Iterator[range]:
    """An array of a band holds about as much as one of [queries, slots], but has queries enough for every core."""
    return runs(range(queries), max(_LOWEST_BAND, floor_power(queries * min(slots, _USUAL_SLOTS) // (heads * slots))))
