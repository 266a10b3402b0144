"""What every grouped product declares about its group list."""

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_shape
from hmops.kernels.interface import Spec
from hmops.ops.index_lists import check_ends, check_sizes
from hmops.reference.grouped_matmul import group_ends

ENDS_STAGE = "GroupEnds group_list* -> ends*\n"


def check_list(group_list: Spec, group_list_type: int, count: int | str) -> None:
    check_shape("group_list", group_list, count)
    check_dtype("group_list", group_list, *INTEGERS)
    if group_list_type not in (0, 1):
        raise ValueError(f"group_list_type is {group_list_type}, expected 0 (running ends) or 1 (sizes)")


def check_rows(x: Tensor, group_list: Tensor, group_list_type: int) -> None:
    """The groups must lie within x's rows."""
    (check_sizes if group_list_type else check_ends)("group_list", group_list.tolist(), x.shape[0])


def covered_rows(group_list: Tensor | None, group_list_type: int, total: int) -> int:
    """How many rows are in some group: all of them, for all that is known, if the list's values are not."""
    return total if group_list is None else int(group_ends(group_list, group_list_type, total)[-1:].sum())


def past_the_last(rows: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    return torch.arange(len(rows), device="cpu") >= covered_rows(group_list, group_list_type, len(rows))
