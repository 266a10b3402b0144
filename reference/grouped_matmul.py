"""Grouped matmul. The two group types are each other's derivatives, so neither is ever differentiated as written."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hmops.reference.precision import wide, wide_dtype
from hmops.reference.stages import piece_from, stage
from hmops.reference.sums import add_long_matmul_

_LARGEST_TRIANGLE = 1024  # 8 MiB


def group_ends(group_list: Tensor, group_list_type: int, total: int) -> Tensor:
    """Running ends as int64. Whatever the list holds, they rise and stay within `total`."""
    values = group_list.long().clamp(0, total)
    if values.device.type == "npu":
        return scan_by_reductions(values, adds=group_list_type == 1).clamp(max=total)
    return values.cumsum(-1).clamp(max=total) if group_list_type == 1 else values.cummax(-1).values


def scan_by_reductions(values: Tensor, adds: bool) -> Tensor:
    """The running sum or maximum of integers that are not negative.

    Ascend runs cummax, and cumsum of int64, on its slow AI CPU; but it reduces a triangle of int64 on the AI Core.
    """
    count = values.shape[-1]
    if count > _LARGEST_TRIANGLE:
        first, second = (scan_by_reductions(half, adds) for half in values.chunk(2, -1))
        return torch.cat([first, second + first[..., -1:] if adds else second.maximum(first[..., -1:])], -1)
    triangle = values.unsqueeze(-2).expand(*values.shape, count).tril()
    return triangle.sum(-1) if adds or count == 0 else triangle.amax(-1)


def each_group(group_list: Tensor, group_list_type: int, total: int) -> Iterator[tuple[int, slice]]:
    ends = stage("GroupEnds", group_ends(group_list, group_list_type, total)).tolist()
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        with piece_from(rows.start):
            yield group, rows


def grouped_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, group_list_type: int) -> Tensor:
    """Group type 0: y[rows of g] = x[rows of g] · weight[g] + bias[g]."""
    x = wide(x)
    y = x.new_zeros(len(x), weight.shape[-1])
    for group, rows in each_group(group_list, group_list_type, len(x)):
        product = stage("Matmul", x[rows] @ wide(weight[group]))
        y[rows] = stage("AddBias", product + (0 if bias is None else wide(bias[group])))
    return y


def grouped_matmul_outer(x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    """Group type 2: y[g] = x[:, part g] · weight[part g]."""
    y = x.new_zeros(len(group_list), len(x), weight.shape[-1], dtype=wide_dtype(x.dtype))
    grouped_matmul_accumulate_(y, x, weight, group_list, group_list_type)
    return y


def grouped_matmul_accumulate_(
    main_grad: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int
) -> None:
    """Group type 2, added into `main_grad`. A bfloat16 one is rounded once, after the sum."""
    dtype = wide_dtype(main_grad.dtype)
    for group, part in each_group(group_list, group_list_type, len(weight)):
        total = add_long_matmul_(main_grad[group].to(dtype), x[:, part].to(dtype), weight[part].to(dtype))
        main_grad[group].copy_(stage("Contract", total))
