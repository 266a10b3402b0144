"""Grouped matmul, and the plain one that the other families use."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.triton.chips import Chip, fit, floor_power, square_side, tile_count
from hmops.kernels.triton.device import grouped_matmul as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense_wide, list_on


def _operand(matrix: Tensor) -> tuple[Tensor, int, bool]:
    """The matrix, the stride of its outer axis, and whether that is the last. It is copied if no stride is 1."""
    if matrix.stride(-1) != 1 and matrix.stride(-2) == 1:
        return matrix, matrix.stride(-1), True
    if matrix.stride(-1) != 1 and matrix.shape[-1] != 1:
        matrix = matrix.contiguous()
    return matrix, matrix.stride(-2), False


def _tiles(chip: Chip, a: Tensor, b: Tensor, adds: bool) -> dict[str, int]:
    """A result that something is added to, and an operand that is widened, pass through the smaller vector memory."""
    widens = a.dtype != b.dtype
    area = min(chip.accumulator_bytes // 4, chip.vector_elements(24)) if adds else chip.accumulator_bytes // 4
    rows = fit(a.shape[-2], square_side(area))
    columns = fit(b.shape[-1], min(area // rows, 256))
    depth = chip.operand_bytes // (2 * (rows + columns) * (4 if widens else a.element_size()))
    if widens or a.dtype == torch.float32:
        depth = min(depth, chip.wide_depth)
    if widens:
        depth = min(depth, chip.vector_elements(24) // max(rows, columns))
    return {"ROWS": rows, "COLUMNS": columns, "DEPTH": fit(a.shape[-1], min(floor_power(depth), 256))}


def _launch(kernel: Any, a: Tensor, b: Tensor, groups: int, adds: bool, **arguments: Any) -> None:
    chip = chip_for(a)
    (rows, depth), columns = a.shape, b.shape[-1]
    tiles = _tiles(chip, a, b, adds)
    a, a_stride, a_transposed = _operand(a)
    b, b_stride, b_transposed = _operand(b)
    if b.ndim == 3:
        arguments["b_group_stride"] = b.stride(0)
    most = groups * tile_count(rows, tiles["ROWS"]) * tile_count(columns, tiles["COLUMNS"])
    launch(
        kernel, (min(chip.matrix_programs, most),), a=a, a_stride=a_stride, b=b, b_stride=b_stride,
        groups=groups, rows=rows, columns=columns, depth=depth, A_TRANSPOSED=a_transposed, B_TRANSPOSED=b_transposed,
        **arguments, **tiles,
    )  # fmt: skip


def matmul(y: Tensor, a: Tensor, b: Tensor) -> None:
    """y = a · b, summed wide and rounded once, whatever the three dtypes."""
    _launch(device.grouped_rows, a, b[None], 1, False, y=y, bias=None, group_list=None, SIZES=False)


def grouped_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, group_list_type: int, out: Any
) -> None:
    _launch(
        device.grouped_rows, x, weight, len(weight), bias is not None, y=out.y,
        bias=None if bias is None else dense_wide(bias), group_list=list_on(x.device, group_list),
        SIZES=group_list_type == 1,
    )  # fmt: skip


def _outer(y: Tensor, a: Tensor, b: Tensor, group_list: Tensor, group_list_type: int, accumulate: bool) -> None:
    _launch(
        device.grouped_outer, a, b, len(y), accumulate, y=y, y_stride=y.stride(1), y_group_stride=y.stride(0),
        group_list=list_on(a.device, group_list), SIZES=group_list_type == 1, ACCUMULATE=accumulate,
    )  # fmt: skip


def grouped_matmul_outer(x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int, out: Any) -> None:
    _outer(out.y, x, weight, group_list, group_list_type, False)


def grouped_matmul_accumulate_(
    main_grad: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int
) -> None:
    overlaps = any(size > 1 and stride == 0 for size, stride in zip(main_grad.shape, main_grad.stride(), strict=True))
    if not overlaps and main_grad.stride(2) == 1:
        _outer(main_grad, x, weight, group_list, group_list_type, True)
    elif not overlaps and main_grad.stride(1) == 1:
        _outer(main_grad.mT, weight.mT, x.mT, group_list, group_list_type, True)
    else:  # no training framework lays a gradient out so; torch adds to it, or says why it cannot
        d_weight = torch.empty_like(main_grad, memory_format=torch.contiguous_format)
        _outer(d_weight, x, weight, group_list, group_list_type, False)
        main_grad.add_(d_weight)


KERNELS = {run.__name__: Kernel(run) for run in (grouped_matmul, grouped_matmul_outer, grouped_matmul_accumulate_)}
