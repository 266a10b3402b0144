"""The one condition that the vendor's sparse kernels put on `topk_indices`, and how it is kept without a sync.

They read exactly the first min(K, visible) slots of a query, and trust them to hold distinct visible indices. Given
others they read stale keys or outside the keys, and some ignore the slots of a query that sees at most K entries.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hmops.kernels.cann.operands import dense, per_row
from hmops.kernels.interface import Spec


class Slots(NamedTuple):
    """`indices` [queries, 1, K] are safe for the vendor. `is_broken` marks the queries whose own were not."""

    indices: Tensor
    is_broken: Tensor

    def nan_where_broken(self, per_query: Tensor) -> Tensor:
        return per_query.masked_fill(per_row(self.is_broken, per_query), torch.nan)


def first_entries(visible: Tensor, count: int) -> Tensor:
    """[queries, count]: the visible entries in their order, and then -1."""
    places = torch.arange(count, dtype=torch.int32, device=visible.device)
    return places.where(places < visible.unsqueeze(1), -1)


def meets_the_condition(indices: Tensor, visible: Tensor) -> Tensor:
    """For each row of [queries, K]. A duplicate passes if more than K are visible: it then counts twice, as it must."""
    count, visible = indices.shape[1], visible.unsqueeze(1)
    is_valid = (indices >= 0) & (indices < visible)
    is_read = torch.arange(count, dtype=torch.int32, device=indices.device) < visible
    listed = indices.where(is_valid & (indices < count), count).long()
    is_listed = visible.new_zeros(len(indices), count + 1).scatter_(1, listed, 1)[:, :count] != 0
    return ((is_valid == is_read) & ((is_listed == is_read) | (visible > count))).all(1)


def safe_slots(topk_indices: Tensor | None, visible: Tensor, count: int) -> Slots:
    """`count` is from `slot_count`, and so differs from K only if every query takes all that it sees."""
    in_order = first_entries(visible, count)
    if topk_indices is None:
        return Slots(in_order.unsqueeze(1), torch.zeros_like(visible, dtype=torch.bool))
    given = topk_indices.reshape(len(visible), -1)
    is_sound = meets_the_condition(given, visible)
    if given.shape[1] == count:
        in_order = dense(given.int().where((is_sound & (visible > count)).unsqueeze(1), in_order))
    return Slots(in_order.unsqueeze(1), ~is_sound)


def slot_count(topk_indices: Tensor | None, entries: Tensor, allowed: Sequence[int]) -> int:
    """The K to give a vendor's op that takes only those `allowed`. `slot_limits` has made sure that there is one."""
    count = _allowed_count(topk_indices, entries, allowed)
    assert count is not None
    return count


def _allowed_count(topk_indices: Tensor | Spec | None, entries: Tensor | Spec, allowed: Sequence[int]) -> int | None:
    rows = entries.shape[1]
    if topk_indices is not None and (count := topk_indices.shape[-1]) < rows:
        return count if count in allowed else None
    return next((count for count in allowed if count >= rows), None)


def slot_limits(topk_indices: Spec | None, entries: Spec, from_indexer: bool, allowed: Sequence[int]) -> str | None:
    if topk_indices is not None and not from_indexer:
        return "needs from_indexer=True"
    if _allowed_count(topk_indices, entries, allowed) is not None:
        return None
    if topk_indices is None or topk_indices.shape[-1] >= entries.shape[1]:
        return f"needs up to {allowed[-1]} entries if it is to take them all, not {entries.shape[1]}"
    choices = f"up to {allowed[-1]}" if len(allowed) == allowed[-1] else f"in {', '.join(map(str, allowed))}"
    return f"needs K {choices}, not {topk_indices.shape[-1]}"
