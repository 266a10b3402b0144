"""Grouped matmul: src/grouped_matmul/."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel


def grouped_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, group_list_type: int, out: Any
) -> None:
    native.grouped_matmul(x, weight, bias, group_list.cpu(), group_list_type, *out)


def grouped_matmul_packed(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    bias: Tensor | None,
    group_list: Tensor,
    group_list_type: int,
    out: Any,
) -> None:
    weight = codes, scales, code_format == "e2m1", *block
    native.grouped_matmul_packed(x, *weight, True, bias, group_list.cpu(), group_list_type, *out)


def grouped_matmul_packed_transposed(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    group_list: Tensor,
    group_list_type: int,
    out: Any,
) -> None:
    weight = codes, scales, code_format == "e2m1", *block
    native.grouped_matmul_packed(x, *weight, False, None, group_list.cpu(), group_list_type, *out)


def grouped_matmul_outer(x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int, out: Any) -> None:
    native.grouped_matmul_outer(x, weight, group_list.cpu(), group_list_type, *out)


def grouped_matmul_accumulate_(
    main_grad: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int
) -> None:
    native.grouped_matmul_accumulate(main_grad, x, weight, group_list.cpu(), group_list_type)


KERNELS = {
    "grouped_matmul": Kernel(grouped_matmul, takes_samples=True),
    # With avx512bf16, a weight beside bfloat16 is rounded to it.
    "grouped_matmul_packed": Kernel(grouped_matmul_packed, takes_samples=True, rounds_inside=True),
    "grouped_matmul_packed_transposed": Kernel(
        grouped_matmul_packed_transposed, takes_samples=True, rounds_inside=True
    ),
    "grouped_matmul_outer": Kernel(grouped_matmul_outer, takes_samples=True),
    "grouped_matmul_accumulate_": Kernel(grouped_matmul_accumulate_),
}
