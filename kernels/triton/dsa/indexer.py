"""Choosing each query's entries: a band's scores by a kernel, and then the best of them.

On CUDA a kernel selects them. Else torch sorts them all. That sort is the stable one, and on Ascend it keeps floats on
the AI Core.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import cover, tile_count
from hmops.kernels.triton.device import selection as device
from hmops.kernels.triton.dsa import arguments
from hmops.kernels.triton.dsa.slots import band_ranges, slots_of, whole_tiles
from hmops.kernels.triton.launch import chip_for, launch, name_of, schedule_of

_MOST_SELECTED = 4096  # which are sorted in registers


def _scores(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
    count: int,
    fills_hidden: bool,
) -> Iterator[tuple[range, Tensor]]:
    """Each band, and its scores as far as any of its queries sees. `fills_hidden` makes all the others -inf."""
    (batch, queries, *_), entry_rows = index_query.shape, index_key.shape[1]
    most_visible = min(entry_rows, arguments.longest_document(index_query, key_lengths) // ratio)
    lead, tiles = arguments.longest_lead(query_lengths, key_lengths), arguments.score_tiles(index_query)
    indexer = arguments.indexer_arguments(index_query, index_key, merge_weight)
    documents = arguments.entry_arguments(index_query, entry_rows, query_lengths, key_lengths, ratio)
    widest = whole_tiles(max(most_visible, count))
    for band in band_ranges(queries, widest, max(1, min(widest, 2048) // count)):
        slots = whole_tiles(max(min(most_visible, (band.stop + lead) // ratio), count if fills_hidden else 1))
        scores = index_query.new_empty((batch, len(band), slots), dtype=torch.float32)
        if fills_hidden:
            scores.fill_(-torch.inf)
        tasks = arguments.most_tiles(len(band), tiles["QUERIES"], query_lengths) * tile_count(slots, tiles["KEYS"])
        launch(
            device.score_entries, arguments.batch_grid(index_query, tasks), scores,
            slots=slots, band=band.start, band_rows=len(band), **indexer, **documents, **tiles,
        )  # fmt: skip
        yield band, scores


def select(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
    out: Any,
) -> None:
    (batch, queries, _, count), documents = out.topk_indices.shape, (actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    visible = slots_of(index_query, index_key, None, *documents).visible
    for band, scores in _scores(index_query, index_key, merge_weight, *documents, count, fills_hidden=False):
        launch(
            device.select_entries, (len(band), batch), out.topk_indices, scores, visible, queries, band.start,
            len(band), scores.shape[2], count, ENTRIES=schedule_of(device.select_entries, scores).slots,
            SLOTS=cover(count, 2),
        )  # fmt: skip


def sort(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
    out: Any,
) -> None:
    count, documents = out.topk_indices.shape[3], (actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    for band, scores in _scores(index_query, index_key, merge_weight, *documents, count, fills_hidden=True):
        best, places = (part[..., :count] for part in scores.sort(dim=-1, descending=True, stable=True))
        out.topk_indices[:, band.start : band.stop, 0].copy_(places).masked_fill_(best == -torch.inf, -1)


def _declines_selecting(index_query: Spec, sparse_count: int, **_: Any) -> str | None:
    if reason := arguments.declines_indexer(index_query):
        return reason
    if name_of(device.select_entries) not in chip_for(index_query).schedules:
        return "has no selecting kernel for this chip"
    return f"selects at most {_MOST_SELECTED} entries, not {sparse_count}" if sparse_count > _MOST_SELECTED else None


KERNELS = {
    "dsa_indexer": [
        Kernel(select, _declines_selecting, name="the selecting kernel"),
        Kernel(sort, arguments.declines_indexer, name="torch's sort"),
    ]
}
