"""Grouped matmul: its two group types, and the form that adds into main_grad."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.triton import packed
from hmops.kernels.triton.operands import dense_wide, distinct, list_on, over_samples
from hmops.kernels.triton.products import by_groups, by_rows


def grouped_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, group_list_type: int, out: Any
) -> None:
    bias = None if bias is None else dense_wide(distinct(bias))
    by_rows(out.y, x.unsqueeze(1), weight, bias, list_on(x.device, group_list), group_list_type == 1)


def grouped_matmul_outer(x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int, out: Any) -> None:
    by_groups(out.y, x.unsqueeze(1), weight.unsqueeze(1), list_on(x.device, group_list), group_list_type == 1)


def grouped_matmul_accumulate_(
    main_grad: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int
) -> None:
    def outer(y: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
        groups = list_on(x.device, group_list), group_list_type == 1
        by_groups(y[None], a[None, None], b[None, None], *groups, accumulate)

    overlaps = any(size > 1 and stride == 0 for size, stride in zip(main_grad.shape, main_grad.stride(), strict=True))
    if not overlaps and main_grad.stride(2) == 1:
        outer(main_grad, x, weight, True)
    elif not overlaps and main_grad.stride(1) == 1:
        outer(main_grad.mT, weight.mT, x.mT, True)
    else:  # no training framework lays a gradient out so; torch adds to it, or says why it cannot
        d_weight = main_grad.new_empty(main_grad.shape, dtype=torch.float32)
        outer(d_weight, x, weight, False)
        main_grad.copy_(d_weight.add_(main_grad))


KERNELS = {
    "grouped_matmul": over_samples(grouped_matmul, "x", 2),
    "grouped_matmul_outer": over_samples(grouped_matmul_outer, "x", 2),
    "grouped_matmul_accumulate_": Kernel(grouped_matmul_accumulate_),
    **packed.KERNELS,
}
