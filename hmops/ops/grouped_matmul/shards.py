"""Grouped matmul on one rank's shard, to which the group list must first be fitted. None of it syncs with the host."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.grouped_matmul import group_ends

Call = Callable[..., Tensor]


def _local_ends(start: int, rows: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    return (group_ends(group_list, group_list_type, start + rows.shape[-2]) - start).clamp(min=0)


def _rolled(rows: Tensor, first: Tensor) -> Tensor:
    """Row `first` moved to the front. torch.roll would need it on the host."""
    count = rows.shape[-2]
    order = (torch.arange(count, device=rows.device) + first.to(rows.device)) % max(count, 1)
    return rows.gather(-2, order.unsqueeze(-1).expand_as(rows))


def matmul(
    call: Call, starts: Mapping[str, int], x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int
) -> Tensor:
    ends = _local_ends(starts["m"], x, group_list, group_list_type)
    first_group, count = starts["g"], weight.shape[-3]
    if first_group == 0:
        return call(group_list=ends[..., :count], group_list_type=0)
    first_row = F.pad(ends, (1, 0)).narrow(-1, first_group, 1)
    y = call(x=_rolled(x, first_row), group_list=ends.narrow(-1, first_group, count) - first_row, group_list_type=0)
    return _rolled(y, -first_row)


def outer(call: Call, starts: Mapping[str, int], weight: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    return call(group_list=_local_ends(starts["k"], weight, group_list, group_list_type), group_list_type=0)
