"""Grouped matmul on one rank's shard, to which the group list must first be fitted. None of it syncs with the host."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.grouped_matmul import group_ends

Call = Callable[..., Tensor]


def held(tensor: Any, axis: int) -> tuple[int, int]:
    """Where this rank's shard of a DTensor starts along `axis`, and its length."""
    start, length, mesh = 0, tensor.shape[axis], tensor.device_mesh
    for dim, placement in enumerate(tensor.placements):
        if placement.is_shard(axis % tensor.ndim):
            chunk = -(-length // mesh.size(dim))
            skipped = min(chunk * mesh.get_local_rank(dim), length)
            start, length = start + skipped, min(chunk, length - skipped)
    return start, length


def _local_ends(rows: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    start, length = held(rows, -2)
    return (group_ends(group_list, group_list_type, rows.shape[-2]) - start).clamp(0, length)


def _rolled(rows: Tensor, first: Tensor) -> Tensor:
    """Row `first` moved to the front. torch.roll would need it on the host."""
    count = rows.shape[-2]
    order = (torch.arange(count, device=rows.device) + first.to(rows.device)) % max(count, 1)
    return rows.gather(-2, order.unsqueeze(-1).expand_as(rows))


def local_matmul(
    call: Call, placed: dict[str, Any], x: Tensor, weight: Tensor, bias: Tensor | None, *groups: Any
) -> Tensor:
    ends = _local_ends(placed["x"], *groups)
    first_group, count = held(placed["weight"], -3)
    if first_group == 0:
        return call(x, weight, bias, ends[..., :count], 0)
    first_row = F.pad(ends, (1, 0)).narrow(-1, first_group, 1)
    y = call(_rolled(x, first_row), weight, bias, ends.narrow(-1, first_group, count) - first_row, 0)
    return _rolled(y, -first_row)


def local_outer(call: Call, placed: dict[str, Any], x: Tensor, weight: Tensor, *groups: Any) -> Tensor:
    return call(x, weight, _local_ends(placed["weight"], *groups), 0)


LOCAL_FORMS: dict[str, Call] = {"hmops::grouped_matmul": local_matmul, "hmops::grouped_matmul_outer": local_outer}
