"""Counting the slots that name each expert, with no host sync."""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import is_dtensor
from hmops.core.dispatch.storage import check_storage

DROPPED = -1  # the expert index of a slot that goes to none
_MOST_IN_INT32 = 2**31 - 1


def count_slots(expert_indices: Tensor, experts: int, start_dim: int = 0) -> Tensor:
    """How many slots name each expert, as int64, over the axes from `start_dim` on. Dropped ones are left out.

    Any other index out of range raises, except on an NPU: see `nan_for_unknown_experts`.
    """
    if is_dtensor(expert_indices):  # every rank needs the counts of all
        expert_indices = expert_indices.full_tensor()  # type: ignore[attr-defined]
    return torch.ops.hmops._count_slots(expert_indices.flatten(start_dim).long(), experts)


def slot_weights(routing_weights: Tensor, expert_indices: Tensor, experts: int) -> Tensor:
    """Zero for a dropped slot, whose weight may be NaN."""
    return nan_for_unknown_experts(routing_weights.masked_fill(expert_indices == DROPPED, 0), expert_indices, experts)


def nan_for_unknown_experts(values: Tensor, expert_indices: Tensor, experts: int) -> Tensor:
    """On an NPU, NaN in the rows of the tokens that have an index out of range. Raising would cost a host sync."""
    if expert_indices.device.type != "npu":
        return values
    is_unknown = expert_indices.clamp(DROPPED, experts - 1) != expert_indices
    return values.masked_fill(is_unknown.any(-1, keepdim=True), torch.nan)


def count_in_int32(slots: Tensor, experts: int) -> Tensor:
    """Ascend scatters int64 on its slow AI CPU, and int32 on the AI Core, where we cannot count on a bounds check.

    An index out of range counts for no expert. It sorts after them all, so that no other slot changes its group.
    """
    parts = slots.clamp(DROPPED, experts).split(_MOST_IN_INT32, -1)
    first, *others = (_scatter_ones(part, experts + 1, torch.int32)[..., :-1].long() for part in parts)
    return sum(others, first).contiguous()


def _scatter_ones(slots: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    counts = slots.new_zeros(*slots.shape[:-1], 1 + experts, dtype=dtype)
    return counts.scatter_add_(-1, slots - DROPPED, torch.ones_like(slots, dtype=dtype))[..., 1:]


def _count(slots: Tensor, experts: int) -> Tensor:
    check_storage("count_slots", ["expert_indices"], [slots], [0])
    if slots.device.type == "npu":
        return count_in_int32(slots, experts)
    try:
        return _scatter_ones(slots, experts, torch.int64).clone(memory_format=torch.contiguous_format)
    except RuntimeError as error:
        if "out of bounds" not in str(error):
            raise
        raise ValueError("count_slots: expert_indices is out of range, expected expert numbers or -1") from None


def _count_samples(info: Any, in_dims: tuple[int, None], slots: Tensor, experts: int) -> tuple[Tensor, int]:
    return torch.ops.hmops._count_slots(slots.movedim(in_dims[0], 0), experts), 0


# An op of its own, so that compiled code raises the same error.
_library = torch.library.Library("hmops", "FRAGMENT")
_library.define("_count_slots(Tensor slots, SymInt experts) -> Tensor")
_library.impl("_count_slots", _count, "CompositeExplicitAutograd")
torch.library.register_fake("hmops::_count_slots", lambda slots, experts: slots.new_empty(*slots.shape[:-1], experts))
torch.library.register_vmap("hmops::_count_slots", _count_samples)
