"""Choosing each query's entries: a band's scores by a kernel, and then torch's sort.

That sort is the stable one, and on Ascend it keeps floats on the AI Core.
"""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.triton.chips import tile_count
from hmops.kernels.triton.device.slots import score_entries
from hmops.kernels.triton.dsa import arguments
from hmops.kernels.triton.dsa.bands import band_ranges, whole_tiles
from hmops.kernels.triton.launch import launch


def dsa_indexer(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
    out: Any,
) -> None:
    (batch, queries, _, count), entry_rows = out.topk_indices.shape, index_key.shape[1]
    most_visible = min(entry_rows, arguments.longest_document(index_query, actual_seq_kvlen) // compress_ratio)
    tiles, slots = arguments.score_tiles(index_query), whole_tiles(max(most_visible, count))
    indexer = arguments.indexer_arguments(index_query, index_key, merge_weight)
    documents = arguments.entry_arguments(index_query, entry_rows, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    for band in band_ranges(queries, slots, max(1, min(slots, 2048) // count)):
        scores = index_query.new_full((batch, len(band), slots), -torch.inf, dtype=torch.float32)
        tasks = arguments.most_tiles(len(band), tiles["QUERIES"], actual_seq_qlen) * tile_count(slots, tiles["KEYS"])
        launch(
            score_entries, arguments.batch_grid(index_query, tasks), scores,
            slots=slots, band=band.start, band_rows=len(band), **indexer, **documents, **tiles,
        )  # fmt: skip
        best, places = (part[..., :count] for part in scores.sort(dim=-1, descending=True, stable=True))
        out.topk_indices[:, band.start : band.stop, 0] = places.int().masked_fill(best == -torch.inf, -1)


KERNELS = {"dsa_indexer": Kernel(dsa_indexer, arguments.declines_indexer)}
