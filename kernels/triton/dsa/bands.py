"""The staged products, a band of queries at a time, which keeps their scratch memory within O(T·K)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.triton.chips import fit, tile_count
from hmops.kernels.triton.device import gathered
from hmops.kernels.triton.device.key_sums import add_terms
from hmops.kernels.triton.dsa.arguments import batch_grid
from hmops.kernels.triton.dsa.key_sums import add_in_order, must_add_in_order, runs_of_terms
from hmops.kernels.triton.dsa.slots import SLOTS, Slots, band_ranges
from hmops.kernels.triton.launch import chip_for, launch, schedule_of

HEADS = 32  # of a tile of elementwise work
_WIDEST_EXACT = 128  # of a tile that is float32, or meets one
_MOST_WIDE_WEIGHTS = 32 * SLOTS  # in a tile; its three terms would spill registers beyond that


def bank_of(keys: Tensor | None) -> Tensor | None:
    """[batch, 1 + rows, width in whole tiles], as device/slots.py describes it."""
    if keys is None:
        return None
    kernels = gathered.dots, gathered.weigh, gathered.scatter
    widest = max(schedule_of(kernel, keys).width for kernel in kernels)
    return F.pad(keys[:, :, 0], (0, -keys.shape[3] % fit(keys.shape[3], widest), 1, 0)).contiguous()


def gradient_bank(bank: Tensor | None) -> Tensor | None:
    return None if bank is None else torch.zeros_like(bank, dtype=torch.float32)


class Band:
    """Some queries of every batch row, with their slots."""

    def __init__(self, query: Tensor, slots: Slots, queries: range) -> None:
        self.query, self.slots = query, slots
        self.queries, self.rows, self.counts = slots.listed(queries)

    def array(self, *axes: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """With a margin at either end, into which `window_gradients` may read."""
        shape = *self.counts.shape, *axes, self.rows.shape[2]
        return self.query.new_empty(math.prod(shape) + 2 * SLOTS, dtype=dtype)[SLOTS:-SLOTS].view(shape)

    def launch(self, kernel: Any, tasks: int, *args: Any, **named: Any) -> None:
        """With so many `tasks` for each query, and with whatever the kernel asks to know of the band."""
        known = {
            "rows": self.rows,
            "counts": self.counts,
            "visible": self.slots.visible_to(self.queries) if self.slots.window_slots else None,
            "queries": self.query.shape[1],
            "band": self.queries.start,
            "band_rows": len(self.queries),
            "slots": self.rows.shape[2],
            "window_slots": self.slots.window_slots,
        }
        asked = {name: value for name, value in known.items() if name in kernel.arg_names}
        launch(kernel, batch_grid(self.query, len(self.queries) * tasks), *args, **asked, **named)

    def dots(
        self,
        left: Tensor,
        width: int,
        bank: Tensor | None,
        window_kv: Tensor | None = None,
        rope: Tensor | None = None,
        rope_bank: Tensor | None = None,
    ) -> Tensor:
        """Of the first `width` channels of `left`."""
        heads, most = left.shape[2], schedule_of(gathered.dots, left)
        if left.dtype == torch.float32:
            most = most._replace(heads=64, width=min(_WIDEST_EXACT, chip_for(left).wide_depth))
        if window_kv is not None and bank is not None:  # each kind of key has buffers of its own
            most = most._replace(heads=64)
        result, tile = self.array(heads), fit(heads, most.heads)
        rope_width = 0 if rope is None else rope.shape[3]
        self.launch(
            gathered.dots, tile_count(heads, tile), result, left, bank, rope, rope_bank, window_kv,
            bank_rows=_size(bank, 1), window_rows=_size(window_kv, 1), heads=heads, stride=left.shape[3], width=width,
            bank_width=_size(bank, 2), rope_width=rope_width, rope_bank_width=_size(rope_bank, 2),
            HEADS=tile, SLOTS=SLOTS, WIDTH=fit(width, most.width), ROPE_WIDTH=fit(rope_width, min(most.width, 64)),
            BY_COLUMNS=_goes_by_columns(left, tile, SLOTS),
        )  # fmt: skip
        return result

    def weigh(
        self, result: Tensor, width: int, weights: Tensor, bank: Tensor | None, window_kv: Tensor | None = None
    ) -> None:
        """Into the first `width` channels of `result`."""
        heads, most = result.shape[2], schedule_of(gathered.weigh, result)
        if weights.dtype == torch.float32:
            keys = window_kv if bank is None else bank
            rows = max(32, chip_for(result).least_rows) if _is_split(keys) else 32
            most = most._replace(heads=rows, slots=_exact_depth(keys, _MOST_WIDE_WEIGHTS // rows), width=_WIDEST_EXACT)
        head_tile, width_tile = fit(heads, most.heads), fit(width, most.width)
        self.launch(
            gathered.weigh, tile_count(heads, head_tile) * tile_count(width, width_tile), result, weights, bank,
            window_kv, bank_rows=_size(bank, 1), window_rows=_size(window_kv, 1), heads=heads, stride=result.shape[3],
            width=width, bank_width=_size(bank, 2), HEADS=head_tile, SLOTS=most.slots, WIDTH=width_tile,
            BY_COLUMNS=_goes_by_columns(weights, head_tile, width_tile),
        )  # fmt: skip

    def scatter(self, bank: Tensor, weights: Tensor, factors: Tensor, more: tuple[Any, Any] = (None, None)) -> None:
        """Adds weightsᵀ·factors, and the same of `more`, to the entries' gradient."""
        (heads, width), most = factors.shape[2:], schedule_of(gathered.scatter, bank)
        if weights.dtype == torch.float32:
            most = most._replace(heads=_exact_depth(factors, 32), width=min(most.width, _WIDEST_EXACT))
        tile, in_order = fit(width, most.width), must_add_in_order(bank)

        def products(terms: Tensor | None, run: range) -> None:
            self.launch(
                gathered.scatter, self.slots.entry_slots // SLOTS, bank, terms, weights, factors, *more,
                first=run.start, count=len(run), bank_rows=bank.shape[1], heads=heads, more_stride=_size(more[1], 3),
                width=width, bank_width=bank.shape[2], HEADS=fit(heads, most.heads), SLOTS=SLOTS, WIDTH=tile,
            )  # fmt: skip

        if chip_for(bank).adds_beside_products and not in_order:
            return products(None, range(len(self.queries)))
        for run in runs_of_terms(range(len(self.queries)), bank.shape[2]):
            terms = bank.new_empty((len(bank), len(run), self.slots.entry_slots, bank.shape[2]))
            products(terms, run)
            if in_order:
                add_in_order(self.rows[:, run.start : run.stop, self.slots.window_slots :], (terms, bank))
            else:
                self.launch(
                    add_terms, 1, bank, terms, first=run.start, count=len(run), bank_rows=bank.shape[1], width=width,
                    bank_width=bank.shape[2], SLOTS=schedule_of(add_terms, bank).slots, WIDTH=tile,
                )  # fmt: skip
            del terms  # before the next is allocated

    def add_window_gradients(
        self, d_window: Tensor, d_dots: Tensor, probabilities: Tensor, d_output: Tensor, means: Tensor
    ) -> None:
        (heads, width), most = self.query.shape[2:], schedule_of(gathered.window_gradients, d_window)
        self.launch(
            gathered.window_gradients, 1, d_window, d_dots, self.query, probabilities, d_output, means,
            window_rows=d_window.shape[1], heads=heads, width=width, halvings=len(self.queries).bit_length(),
            HEADS=fit(heads, min(most.heads, chip_for(d_window).depth(d_dots.dtype))), SLOTS=SLOTS,
            WIDTH=fit(width, most.width),
        )  # fmt: skip


def _size(tensor: Tensor | None, axis: int) -> int:
    return 0 if tensor is None else tensor.shape[axis]


def _goes_by_columns(left: Tensor, rows: int, columns: int) -> bool:
    return left.dtype != torch.float32 and chip_for(left).needs_transposing(rows, columns)


def _is_split(narrow: Any) -> bool:
    """Whether a float32 tile is split for the matrix units when it meets this one."""
    return narrow.dtype == torch.bfloat16


def _exact_depth(narrow: Any, most: int) -> int:
    return most if _is_split(narrow) else min(most, chip_for(narrow).wide_depth)


def bands(query: Tensor, slots: Slots, heads: int) -> Iterator[Band]:
    """Of all queries. `heads` is the most that an array of a band will have."""
    widest = max(heads, fit(query.shape[3], _WIDEST_EXACT))
    for queries in band_ranges(query.shape[1], slots.window_slots + slots.entry_slots, widest):
        yield Band(query, slots, queries)
