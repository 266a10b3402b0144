"""The sparse ops' products, a band of queries at a time, which keeps their scratch memory within O(T·K)."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.triton.chips import fit, floor_power, tile_count
from hmops.kernels.triton.device import gathered
from hmops.kernels.triton.device.slots import list_slots
from hmops.kernels.triton.dsa.arguments import batch_grid, entry_arguments, longest_document
from hmops.kernels.triton.launch import chip_for, launch

SLOTS = 64  # a query's count of slots is a multiple of this
HEADS = 32  # of a tile of elementwise work
_WIDEST = 128
_LOWEST_BAND, _USUAL_SLOTS = 256, 2048


def whole_tiles(count: int, tile: int = SLOTS) -> int:
    return tile_count(count, tile) * tile


def band_ranges(queries: int, slots: int, heads: int) -> Iterator[range]:
    """An array of a band holds about as much as one of [queries, slots], but has queries enough for every core."""
    height = max(_LOWEST_BAND, floor_power(queries * min(slots, _USUAL_SLOTS) // (heads * slots)))
    for first in range(0, queries, height):
        yield range(first, min(first + height, queries))


def bank_of(*parts: Tensor | None) -> Tensor:
    """[batch, 1 + rows, width in whole tiles], as device/slots.py describes it."""
    keys = torch.cat([part[:, :, 0] for part in parts if part is not None], 1)
    return F.pad(keys, (0, -keys.shape[2] % fit(keys.shape[2], _WIDEST), 1, 0)).contiguous()


def gradient_bank(op: str, bank: Tensor) -> Tensor:
    if torch.are_deterministic_algorithms_enabled():
        message = (
            f"{op} sums the keys' gradient with atomics on the triton backend, so it is not deterministic, as "
            "torch.use_deterministic_algorithms asks. Pass that warn_only=True, or use hmops.backend('reference')."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        if not bank.is_cpu:  # where one program runs after another
            warnings.warn(message, stacklevel=2)
    return torch.zeros_like(bank, dtype=torch.float32)


def copy_rows(gradient: Tensor | None, bank: Tensor | None, first: int) -> None:
    """Fills a keys' gradient from a `gradient_bank`, in which so many keys come first."""
    if gradient is not None and bank is not None:
        gradient[:, :, 0] = bank[:, 1 + first : 1 + first + gradient.shape[1], : gradient.shape[3]]


class Band:
    """Some queries of every batch row, with their slots. `arguments` are those that every kernel over it takes."""

    def __init__(self, query: Tensor, slots: int, queries: range) -> None:
        self.query, self.first, self.height, self.slots = query, queries.start, len(queries), slots
        rows = query.new_empty((len(query), self.height, slots), dtype=torch.int32)
        counts = query.new_zeros((len(query), self.height), dtype=torch.int32)
        self.arguments: dict[str, Any] = {"rows": rows, "counts": counts, "queries": query.shape[1], "slots": slots}
        self.arguments |= {"band": self.first, "band_rows": self.height}

    def array(self, *axes: int) -> Tensor:
        return self.query.new_empty((len(self.query), self.height, *axes, self.slots), dtype=torch.float32)

    def launch(self, kernel: Any, tasks: int, *args: Any, **named: Any) -> None:
        """With so many `tasks` for each query."""
        launch(kernel, batch_grid(self.query, self.height * tasks), *args, **self.arguments | named)

    def dots(self, left: Tensor, width: int, bank: Tensor, rope: Tensor | None = None, rope_bank: Any = None) -> Tensor:
        """Of the first `width` channels of `left`."""
        heads, depth = left.shape[2], min(_WIDEST, chip_for(left).depth(left.dtype))
        result, tile = self.array(heads), fit(heads, 64)
        rope_width, rope_bank_width = (0, 0) if rope is None else (rope.shape[3], rope_bank.shape[2])
        self.launch(
            gathered.dots, tile_count(heads, tile), result, left, bank, rope, rope_bank, **_sizes(bank, heads, width),
            stride=left.shape[3], rope_width=rope_width, rope_bank_width=rope_bank_width,
            HEADS=tile, SLOTS=SLOTS, WIDTH=fit(width, depth), ROPE_WIDTH=fit(rope_width, depth),
        )  # fmt: skip
        return result

    def weigh(self, result: Tensor, width: int, weights: Tensor, bank: Tensor) -> None:
        """Into the first `width` channels of `result`."""
        heads = result.shape[2]
        tiles = {"HEADS": fit(heads, 32), "SLOTS": _depth(bank, SLOTS), "WIDTH": fit(width, _WIDEST)}
        tasks = tile_count(heads, tiles["HEADS"]) * tile_count(width, tiles["WIDTH"])
        sizes = _sizes(bank, heads, width)
        self.launch(gathered.weigh, tasks, result, weights, bank, stride=result.shape[3], **sizes, **tiles)

    def scatter(self, bank: Tensor, weights: Tensor, factors: Tensor, more: tuple[Any, Any] = (None, None)) -> None:
        heads, width = factors.shape[2:]
        tile, sizes = fit(width, _WIDEST), _sizes(bank, heads, width)
        named = {"more_stride": 0 if more[1] is None else more[1].shape[3], **sizes}
        named |= {"HEADS": fit(heads, _depth(factors, 32)), "WIDTH": tile}
        named["SLOTS"] = 32 if chip_for(bank).adds_beside_products else SLOTS  # atomics' addresses need registers
        if chip_for(bank).adds_beside_products:
            tiles = tile_count(width, tile)
            self.launch(
                gathered.scatter, tiles, bank, None, weights, factors, *more, first_column=0, tiles=tiles, **named
            )
            return
        terms = self.array(tile)
        for column in range(0, width, tile):
            self.launch(
                gathered.scatter, 1, bank, terms, weights, factors, *more, first_column=column, tiles=1, **named
            )
            self.launch(
                gathered.add_terms, 1, bank, terms, bank_rows=bank.shape[1], bank_width=bank.shape[2], column=column,
                SLOTS=SLOTS, WIDTH=tile,
            )  # fmt: skip


def _sizes(bank: Tensor, heads: int, width: int) -> dict[str, int]:
    return {"bank_rows": bank.shape[1], "bank_width": bank.shape[2], "heads": heads, "width": width}


def _depth(narrow: Tensor, most: int) -> int:
    """Of a product with a float32 tile, which only beside bfloat16 is split for the matrix units."""
    return most if narrow.dtype == torch.bfloat16 else min(most, chip_for(narrow).wide_depth)


def bands(
    query: Tensor,
    entries: Tensor | None,
    topk_indices: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
    heads: int,
    window_kv: Tensor | None = None,
    sliding_window: int | None = None,
) -> Iterator[Band]:
    """Of all queries, with their slots listed. `heads` is the most that an array of a band will have."""
    entry_rows, longest = 0 if entries is None else entries.shape[1], longest_document(query, key_lengths)
    window = 0 if window_kv is None else min(sliding_window or 0, window_kv.shape[1], longest)
    top_k = 0
    if topk_indices is not None:
        narrow = topk_indices if topk_indices.dtype == torch.int32 else topk_indices.clamp(-1, entry_rows).int()
        topk_indices, top_k = narrow.contiguous(), topk_indices.shape[3]
    documents = entry_arguments(query, entry_rows, query_lengths, key_lengths, ratio, window_kv)
    slots = whole_tiles(max(1, window + (top_k or min(entry_rows, longest // ratio))))
    for queries in band_ranges(query.shape[1], slots, max(heads, fit(query.shape[3], _WIDEST))):
        band = Band(query, slots, queries)
        band.launch(list_slots, 1, indices=topk_indices, top_k=top_k, window=window, SLOTS=SLOTS, **documents)
        yield band
