"""Grouped matmul: src/grouped_matmul/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel


def grouped_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, group_list_type: int, out: Any
) -> None:
    native.grouped_matmul(x, weight, bias, group_list.cpu(), group_list_type, *out)


def grouped_matmul_outer(x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int, out: Any) -> None:
    native.grouped_matmul_outer(x, weight, group_list.cpu(), group_list_type, *out)


def grouped_matmul_accumulate_(
    main_grad: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int
) -> None:
    native.grouped_matmul_accumulate(main_grad, x, weight, group_list.cpu(), group_list_type)


KERNELS = {
    "grouped_matmul": Kernel(grouped_matmul, takes_samples=True),
    "grouped_matmul_outer": Kernel(grouped_matmul_outer, takes_samples=True),
    "grouped_matmul_accumulate_": Kernel(grouped_matmul_accumulate_),
}
