"""The grids, tiles and arguments that the family's device kernels take alike."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Spec
from hmops.kernels.triton.chips import cover, fit, floor_power, square_side, tile_count
from hmops.kernels.triton.launch import chip_for
from hmops.kernels.triton.operands import dense_wide, distinct, list_on
from hmops.reference.dsa.documents import MOST_KEY_TOKENS

_MOST_PROGRAMS = 65535  # in a whole grid on Ascend, and along its second axis on CUDA
_MOST_INDEX_WIDTH = 256


def document_arguments(
    query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> dict[str, Any]:
    return {
        "query_ends": list_on(query.device, query_lengths),
        "key_ends": list_on(query.device, key_lengths),
        "documents": 1 if query_lengths is None else query_lengths.shape[1],
        "queries": query.shape[1],
        "keys": key.shape[1],
    }


def entry_arguments(
    query: Tensor,
    entry_rows: int,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
    window_kv: Tensor | None = None,
) -> dict[str, Any]:
    """`document_arguments` for a kernel that reads entries."""
    arguments = document_arguments(query, query, query_lengths, key_lengths)
    if key_lengths is not None:  # without a window, only the entries bound the key tokens
        arguments["keys"] = (entry_rows + arguments["documents"]) * ratio if window_kv is None else window_kv.shape[1]
    return {**arguments, "entries": entry_rows, "ratio": ratio}


def longest_document(query: Tensor, key_lengths: Tensor | None) -> int:
    """A bound on a document's key tokens that costs no sync. It sizes scratch memory, which all documents share."""
    if key_lengths is None:
        return query.shape[1]
    if not key_lengths.is_cpu:
        return MOST_KEY_TOKENS
    return max((end - start for row in key_lengths.tolist() for start, end in _rising_pairs(row)), default=0)


def longest_lead(query_lengths: Tensor | None, key_lengths: Tensor | None) -> int:
    """Likewise, a bound on how many more key tokens than i + 1 the query in row i has seen."""
    if query_lengths is None or key_lengths is None:
        return 0
    if not (query_lengths.is_cpu and key_lengths.is_cpu):
        return MOST_KEY_TOKENS
    rows = zip(query_lengths.tolist(), key_lengths.tolist(), strict=True)
    pairs = (pair for q, k in rows for pair in zip(_rising_pairs(q), _rising_pairs(k), strict=True))
    return max((k_end - k_start - q_end for (_, q_end), (k_start, k_end) in pairs), default=0)


def _rising_pairs(ends: list[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(ends, max, initial=0))


def in_batches(**tensors: Tensor | None) -> dict[str, Any]:
    """Each tensor and its pitch. What vmap's samples share is not copied for each."""
    arguments: dict[str, Any] = {}
    for name, tensor in tensors.items():
        rows = None if tensor is None else distinct(tensor).contiguous()
        arguments |= {name: rows, f"{name}_pitch": 0 if rows is None or len(rows) == 1 else rows.shape[1]}
    return arguments


def indexer_arguments(index_query: Tensor, index_key: Tensor, head_weights: Tensor) -> dict[str, Any]:
    width = index_query.shape[3]
    tile = fit(width, chip_for(index_query).wide_depth if index_query.dtype == torch.float32 else _MOST_INDEX_WIDTH)
    return {
        **in_batches(index_query=index_query, index_key=index_key),
        "weights": dense_wide(head_weights.mT),
        "index_heads": index_query.shape[2],
        "index_width": width,
        "INDEX_WIDTH": tile,
        "INDEX_PARTS": cover(width, 16) // tile,
    }


def score_tiles(query: Tensor, at_once: int = 1) -> dict[str, int]:
    """Tiles of scores, for a kernel that works out `at_once` of them side by side."""
    chip, width = chip_for(query), min(cover(query.shape[3]), _MOST_INDEX_WIDTH)
    area = min(chip.vector_elements(48), chip.accumulator_bytes // (16 * at_once))
    if query.dtype == torch.float32:
        area = min(area, chip.wide_area // (8 * at_once))
    side = min(square_side(2 * area), floor_power(chip.operand_bytes // (4 * width * query.element_size())))
    rows = max(side, 16 if query.dtype == torch.float32 else chip.least_rows)
    return {"QUERIES": rows, "KEYS": max(16, min(side, area // rows))}


def most_tiles(tokens: int, side: int, lengths: Tensor | None) -> int:
    """Each document may end inside a tile."""
    return tile_count(tokens, side) + (0 if lengths is None else lengths.shape[1] - 1)


def batch_grid(query: Tensor, tiles: int, vector: bool = False) -> tuple[int, int]:
    programs = chip_for(query).vector_programs if vector else chip_for(query).matrix_programs
    return min(programs, tiles, _MOST_PROGRAMS // len(query)), len(query)


def declines_batch(query: Spec, **_: Any) -> str | None:
    batch = query.shape[0]
    return f"needs a batch of at most {_MOST_PROGRAMS}, not {batch}" if batch > _MOST_PROGRAMS else None


def declines_indexer(index_query: Spec, **_: Any) -> str | None:
    if index_query.shape[3] > _MOST_INDEX_WIDTH:
        return f"needs indexer heads of at most {_MOST_INDEX_WIDTH}, not {index_query.shape[3]}"
    return declines_batch(index_query)
