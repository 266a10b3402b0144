"""The dense loss. Its gradients are made a band of queries at a time, which keeps memory linear without atomics."""

import math
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.triton.chips import USUAL_TOKENS, cover, fit, floor_power, tile_count
from hmops.kernels.triton.device import dsa as device
from hmops.kernels.triton.dsa.arguments import (
    batch_grid,
    declines_batch,
    declines_indexer,
    document_arguments,
    in_batches,
    indexer_arguments,
    most_tiles,
    score_tiles,
)
from hmops.kernels.triton.launch import chip_for, launch, schedule_of
from hmops.kernels.triton.operands import dense
from hmops.reference.dsa.losses import backward_from


def _teacher_arguments(
    query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None, scale: float
) -> dict[str, Any]:
    """Heads wider than a tile, such as absorbed MLA's, are multiplied in parts."""
    arguments: dict[str, Any] = {"heads": query.shape[2], "key_heads": key.shape[2], "scale": scale}
    chip = chip_for(query)
    most = min(128, chip.depth(query.dtype), floor_power(chip.operand_bytes // (512 * query.element_size())))
    for prefix, part in (("", query), ("rope_", query_rope)):
        width = 0 if part is None else part.shape[3]
        tile = fit(width, most)
        arguments[f"{prefix}width"] = width
        arguments |= {f"{prefix}width".upper(): tile, f"{prefix}parts".upper(): tile_count(width, tile)}
    for name, rope in (("query_rope", query_rope), ("key_rope", key_rope)):
        arguments[f"{name}_heads"] = 0 if rope is None else rope.shape[2]
    return arguments | in_batches(query=query, key=key, query_rope=query_rope, key_rope=key_rope)


def _gradient_tiles(index_query: Tensor, tiles: dict[str, int]) -> dict[str, int]:
    """They also hold rows of the indexer's width. Each lies within one of the `tiles` in which d_scores is written."""
    side = min(tiles["KEYS"], chip_for(index_query).vector_elements(48) // cover(index_query.shape[3]))
    if index_query.dtype != torch.bfloat16:  # d_scores is then multiplied in float32
        side = min(side, chip_for(index_query).wide_depth)
    return dict.fromkeys(tiles, max(16, side))


def _most_cores(operand: Tensor) -> int:
    """A smaller tile is not worth the last tenth."""
    return math.ceil(0.9 * chip_for(operand).cores)


def _head_major(statistic: Tensor) -> Tensor:
    """[batch, key heads, queries, query heads of each] as [batch, heads, queries]."""
    return statistic.mT.contiguous()


def dsa_dense_indexer_lse(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    out: Any,
) -> None:
    out.maximum.fill_(-torch.inf)
    out.exp_sum.zero_()
    tiles = score_tiles(index_query)
    tiles["QUERIES"] = min(tiles["QUERIES"], max(16, floor_power(USUAL_TOKENS // _most_cores(index_query))))
    if index_query.dtype != torch.float32:
        tiles["KEYS"] = max(tiles["KEYS"], chip_for(index_query).least_rows)
    grid = batch_grid(index_query, most_tiles(index_query.shape[1], tiles["QUERIES"], query_lengths))
    launch(
        device.indexer_lse, grid, out.maximum, out.exp_sum, **tiles,
        **indexer_arguments(index_query, index_key, head_weights),
        **document_arguments(index_query, index_key, query_lengths, key_lengths),
    )  # fmt: skip


def dsa_dense_attention_lse(
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
    out: Any,
) -> None:
    maximum, exp_sum = (out.maximum.new_full(out.maximum.mT.shape, value) for value in (-torch.inf, 0))
    tiles = score_tiles(query)
    grid = batch_grid(query, most_tiles(query.shape[1], tiles["QUERIES"], query_lengths) * query.shape[2])
    launch(
        device.attention_lse, grid, maximum, exp_sum, **tiles,
        **_teacher_arguments(query, key, query_rope, key_rope, scale),
        **document_arguments(query, key, query_lengths, key_lengths),
    )  # fmt: skip
    out.maximum.copy_(maximum.mT)
    out.exp_sum.copy_(exp_sum.mT)


def dsa_dense_indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    indexer_max: Tensor,
    indexer_sum: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
    keep_gradients: bool,
    out: Any,
) -> None:
    batch, queries, heads, width = index_query.shape
    keys, tiles = index_key.shape[1], score_tiles(index_query, at_once=2)
    tiles["KEYS"] = min(tiles["KEYS"], schedule_of(device.divergence, index_query).slots)
    small_tiles = _gradient_tiles(index_query, tiles)
    # For self-attention a band's d_scores is at most a quarter the size of the queries' gradient, or one tile high.
    tallest = max(tiles["QUERIES"], floor_power(heads * width // 4))
    if tallest // small_tiles["QUERIES"] * heads * batch < _most_cores(index_query):  # too few heads to give all work
        tallest *= 2
    band_rows = min(queries, tallest) if keep_gradients else queries
    shared: dict[str, Any] = {
        **indexer_arguments(index_query, index_key, head_weights),
        **document_arguments(index_query, index_key, query_lengths, key_lengths),
        "band_rows": band_rows,
        "d_scores": out.kl.new_empty((batch, band_rows, keys)) if keep_gradients else None,
    }
    of_divergence = {
        **_teacher_arguments(query, key, query_rope, key_rope, scale),
        "softmax_max": _head_major(softmax_max),
        "softmax_sum": _head_major(softmax_sum),
        "indexer_max": dense(indexer_max),
        "indexer_sum": dense(indexer_sum),
    }
    grid = batch_grid(
        index_query, most_tiles(band_rows, tiles["QUERIES"], query_lengths) * tile_count(keys, tiles["KEYS"])
    )
    if keep_gradients:
        side = depth = small_tiles["QUERIES"]
        # wgmma needs a longer axis to sum over. Wider heads would then spill.
        if index_query.dtype == torch.bfloat16 and width <= 128:
            depth = max(side, min(chip_for(index_query).least_rows, tiles["QUERIES"]))
        query_tiles, key_tiles = small_tiles | {"KEYS": depth}, small_tiles | {"QUERIES": depth}
        # The first band sees only as many keys as it has queries: too few tiles, unless programs share the heads.
        parts = math.gcd(heads, floor_power(chip_for(index_query).parts_to_fill(tile_count(tallest, side))))
        query_grid = batch_grid(index_query, most_tiles(band_rows, side, query_lengths) * heads)
        key_grid = batch_grid(index_query, most_tiles(keys, side, key_lengths) * parts)
        d_query, d_weights = out.kept_query.zero_(), torch.zeros_like(shared["weights"])
        d_key = out.kl.new_zeros((batch, keys, parts, width))
    bands = range(0, queries, band_rows)
    sums = out.kl.new_empty((len(bands), batch, grid[0], tiles["QUERIES"]))
    for band, band_sums in zip(bands, sums, strict=True):
        launch(device.divergence, grid, band_sums, band=band, **shared, **of_divergence, **tiles)
        if keep_gradients:
            launch(device.query_gradients, query_grid, d_query, d_weights, band=band, **shared, **query_tiles)
            launch(device.key_gradients, key_grid, d_key, band=band, parts=parts, **shared, **key_tiles)
    torch.sum(sums, (0, 2, 3), out=out.kl)
    if keep_gradients:
        torch.sum(d_key, 2, keepdim=True, out=out.kept_key)
        out.kept_weights.copy_(d_weights.mT)


KERNELS = {
    "dsa_dense_indexer_lse": Kernel(dsa_dense_indexer_lse, declines_indexer),
    "dsa_dense_attention_lse": Kernel(dsa_dense_attention_lse, declines_batch),
    "dsa_dense_indexer_kl_loss": Kernel(dsa_dense_indexer_kl_loss, declines_indexer),
    "dsa_dense_indexer_kl_loss_backward": Kernel(backward_from(dsa_dense_indexer_kl_loss), declines_indexer),
}
