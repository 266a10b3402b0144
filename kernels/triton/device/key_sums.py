# mypy: allow-untyped-defs
"""Adding the terms that a band's slots have left in memory to their rows of a wide bank. See slots.py."""

import triton.language as tl

from .dsa import in_batch
from .gathered import bank_tile
from .slots import in_rows
from .tiles import kernel, load_tile, load_vector, offset, store_vector


@kernel
def add_terms(
    bank, terms, rows, counts, band_rows, slots, window_slots, first, count, bank_rows, width, bank_width,
    SLOTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """With atomics. `terms` is [batch, count, entry slots, bank_width], for the band's queries from `first` on."""
    bank, listed, columns = in_batch(bank, bank_rows, bank_width), slots - window_slots, tl.cdiv(width, WIDTH)
    for task in range(tl.program_id(0), count * columns, tl.num_programs(0)):
        t, column = first + task // columns, task % columns * WIDTH
        own = in_rows(terms, t - first, count, offset(listed, bank_width))
        for j in range(window_slots, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
            chosen = tl.load(in_rows(rows, t, band_rows, slots) + j + tl.arange(0, SLOTS))
            tile = load_tile(own, bank_width, j - window_slots, listed, column, bank_width, SLOTS, WIDTH)
            tl.atomic_add(bank_tile(bank, bank_width, chosen, column, WIDTH), tile, sem="relaxed")


@kernel
def sum_terms(bank, terms, order, ends, count, bank_rows, bank_width, WIDTH: tl.constexpr):
    """In a fixed order: one program owns each row but the first.

    `order` [batch, count] lists the terms by their rows, and `ends` [batch, bank_rows] where each row's end in it.
    """
    bank, terms = in_batch(bank, bank_rows, bank_width), in_batch(terms, count, bank_width)
    order, ends, columns = in_batch(order, count, 1), in_batch(ends, bank_rows, 1), tl.cdiv(bank_width, WIDTH)
    for task in range(tl.program_id(0), (bank_rows - 1) * columns, tl.num_programs(0)):
        row, column = 1 + task // columns, task % columns * WIDTH
        start, end = tl.load(ends + row - 1), tl.load(ends + row)
        if end > start:
            total = load_vector(bank + offset(row, bank_width), column, bank_width, WIDTH)
            for place in range(start, end):
                total += load_vector(terms + offset(tl.load(order + place), bank_width), column, bank_width, WIDTH)
            store_vector(bank + offset(row, bank_width), column, bank_width, total)
