"""Summing the gradient of entries that many queries list. It is a wide *bank*, whose first row no key has."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hmops.kernels.counting import count_at_most
from hmops.kernels.triton.chips import cover, tile_count
from hmops.kernels.triton.device import key_sums as device
from hmops.kernels.triton.dsa.arguments import batch_grid
from hmops.kernels.triton.dsa.slots import runs
from hmops.kernels.triton.launch import launch, schedule_of
from hmops.kernels.triton.sorting import stable_order

USUAL_WIDTH = 128


def must_add_in_order(keys: Tensor) -> bool:
    """On the CPU one program runs after another, so a warning about atomics would have nothing to say."""
    only_warns = keys.is_cpu and torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not only_warns


def runs_of_terms(band: range, width: int) -> Iterator[range]:
    """Parts of a band, whose terms of that `width` take no more memory than 128 for each of the band's slots."""
    return runs(band, tile_count(len(band), tile_count(width, USUAL_WIDTH)))


def add_in_order(rows: Tensor, *sums: tuple[Tensor, Tensor]) -> None:
    """Adds terms [batch, queries, slots, width] to their `rows` [batch, queries, slots] of the bank in each pair."""
    rows, bank_rows = rows.flatten(1), sums[0][1].shape[1]
    order, ends = stable_order(rows), count_at_most(rows, bank_rows)
    for terms, bank in sums:
        width = min(cover(bank.shape[2]), schedule_of(device.sum_terms, bank).width)
        launch(
            device.sum_terms, batch_grid(bank, bank_rows, vector=True), bank, terms, order, ends,
            rows.shape[1], bank_rows, bank.shape[2], WIDTH=width,
        )  # fmt: skip


def copy_rows(gradient: Tensor | None, bank: Tensor | None) -> None:
    if gradient is not None and bank is not None:
        gradient[:, :, 0] = bank[:, 1:, : gradient.shape[3]]
