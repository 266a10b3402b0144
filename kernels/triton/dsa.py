"""The indexer loss. Its gradients are made a band of queries at a time, which keeps memory linear without atomics."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import cover, fit, floor_power, square_side, tile_count
from hmops.kernels.triton.device import dsa as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense, dense_wide, list_on
from hmops.reference.dsa_backward import backward_from

_MOST_PROGRAMS = 65535  # in a whole grid on Ascend, and along its second axis on CUDA
_MOST_INDEX_WIDTH = 256


def _documents(query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None) -> dict[str, Any]:
    return {
        "query_ends": list_on(query.device, query_lengths),
        "key_ends": list_on(query.device, key_lengths),
        "documents": 1 if query_lengths is None else query_lengths.shape[1],
        "queries": query.shape[1],
        "keys": key.shape[1],
    }


def _indexer(index_query: Tensor, index_key: Tensor, head_weights: Tensor) -> dict[str, Any]:
    return {
        "index_query": dense(index_query),
        "index_key": dense(index_key),
        "weights": dense_wide(head_weights.mT),
        "index_heads": index_query.shape[2],
        "index_width": index_query.shape[3],
        "INDEX_WIDTH": cover(index_query.shape[3], 16),
    }


def _teacher(
    query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None, scale: float
) -> dict[str, Any]:
    """Heads wider than a tile, such as absorbed MLA's, are multiplied in parts."""
    arguments: dict[str, Any] = {"heads": query.shape[2], "key_heads": key.shape[2], "scale": scale}
    most = min(128, floor_power(chip_for(query).operand_bytes // (512 * query.element_size())))
    for prefix, part in (("", query), ("rope_", query_rope)):
        width = 0 if part is None else part.shape[3]
        tile = fit(width, most)
        arguments[f"{prefix}width"] = width
        arguments |= {f"{prefix}width".upper(): tile, f"{prefix}parts".upper(): tile_count(width, tile)}
    for name, rope in (("query_rope", query_rope), ("key_rope", key_rope)):
        arguments |= {name: dense(rope), f"{name}_heads": 0 if rope is None else rope.shape[2]}
    return arguments | {"query": dense(query), "key": dense(key)}


def _tiles(query: Tensor, gradients: bool = False) -> dict[str, int]:
    """Square tiles of scores. Those of the gradients also hold rows of the indexer's width, so they may be smaller."""
    chip, width = chip_for(query), min(cover(query.shape[3]), _MOST_INDEX_WIDTH)
    side = min(square_side(chip.vector_elements(48)), chip.operand_bytes // (4 * width * query.element_size()))
    if gradients:
        side = min(side, chip.vector_elements(48) // width)
    side = max(16, floor_power(side))
    return {"QUERIES": side, "KEYS": side}


def _grid(query: Tensor, tiles: int) -> tuple[int, int]:
    return min(chip_for(query).matrix_programs, tiles, _MOST_PROGRAMS // len(query)), len(query)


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
    launch(
        device.indexer_lse, _grid(index_query, index_query.shape[1]), out.maximum, out.exp_sum,
        **_indexer(index_query, index_key, head_weights), **_tiles(index_query),
        **_documents(index_query, index_key, query_lengths, key_lengths),
    )  # fmt: skip


def dsa_dense_attention_lse(
    query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None, out: Any, **teacher: Any
) -> None:
    maximum, exp_sum = (out.maximum.new_full(out.maximum.mT.shape, value) for value in (-torch.inf, 0))
    launch(
        device.attention_lse, _grid(query, query.shape[1] * query.shape[2]), maximum, exp_sum,
        **_teacher(query, key, **teacher), **_documents(query, key, query_lengths, key_lengths), **_tiles(query),
    )  # fmt: skip
    out.maximum.copy_(maximum.mT)
    out.exp_sum.copy_(exp_sum.mT)


def dsa_dense_indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    indexer_max: Tensor,
    indexer_sum: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    keep_gradients: bool,
    out: Any,
    **teacher: Any,
) -> None:
    batch, queries, heads, width = index_query.shape
    keys, tiles, grid = index_key.shape[1], _tiles(index_query), _grid(index_query, queries * heads)
    shared = _indexer(index_query, index_key, head_weights)
    shared |= _documents(index_query, index_key, query_lengths, key_lengths)
    attention = _teacher(**teacher) | {"softmax_max": _head_major(softmax_max), "softmax_sum": _head_major(softmax_sum)}
    attention |= {"indexer_max": dense(indexer_max), "indexer_sum": dense(indexer_sum)}
    shared |= {"band_rows": queries, "d_scores": None}
    if keep_gradients:
        # For self-attention a band's d_scores is at most a quarter the size of the queries' gradient, or one tile high.
        shared["band_rows"] = min(queries, max(tiles["QUERIES"], floor_power(heads * width // 4)))
        shared["d_scores"] = out.kl.new_empty((batch, shared["band_rows"], keys))
        d_query, d_key, d_weights = out.kept_query.zero_(), out.kept_key.zero_(), torch.zeros_like(shared["weights"])
    bands = range(0, queries, shared["band_rows"])
    sums = out.kl.new_empty((len(bands), batch, grid[0], tiles["QUERIES"]))
    for band, band_sums in zip(bands, sums, strict=True):
        launch(device.divergence, grid, band_sums, band=band, **shared, **attention, **tiles)
        if keep_gradients:
            launch(device.query_gradients, grid, d_query, d_weights, band=band, **shared, **_tiles(index_query, True))
            launch(device.key_gradients, grid, d_key, band=band, **shared, **_tiles(index_query, True))
    torch.sum(sums, (0, 2, 3), out=out.kl)
    if keep_gradients:
        out.kept_weights.copy_(d_weights.mT)


def _declines(index_query: Spec | None = None, query: Spec | None = None, **_: Any) -> str | None:
    for spec in (index_query, query):
        if spec is not None and spec.shape[0] > _MOST_PROGRAMS:
            return f"needs a batch of at most {_MOST_PROGRAMS}, not {spec.shape[0]}"
    if index_query is not None and index_query.shape[3] > _MOST_INDEX_WIDTH:
        return f"needs indexer heads of at most {_MOST_INDEX_WIDTH}, not {index_query.shape[3]}"
    return None


KERNELS = {
    "dsa_dense_indexer_lse": Kernel(dsa_dense_indexer_lse, _declines),
    "dsa_dense_attention_lse": Kernel(dsa_dense_attention_lse, _declines),
    "dsa_dense_indexer_kl_loss": Kernel(dsa_dense_indexer_kl_loss, _declines),
    "dsa_dense_indexer_kl_loss_backward": Kernel(backward_from(dsa_dense_indexer_kl_loss), _declines),
}
