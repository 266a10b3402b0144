"""Grouped matmul.

The group list always goes in as running ends in an int64 tensor: a Python list selects another overload, and on A2
and A3 the accumulating op drops group_list_type.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.cann.decoding import decoded_slabs
from hmops.kernels.cann.kernel import VendorKernel
from hmops.kernels.cann.limits import HALVES, at_most, one_of
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import VendorOp
from hmops.kernels.interface import Spec
from hmops.kernels.transfer import upload
from hmops.reference.grouped_matmul import group_ends

_MATMUL = VendorOp("npu_grouped_matmul")
_ADD = VendorOp("npu_grouped_matmul_add_")
_MAX_GROUPS = 1024
_MAX_INNER_AXIS = 65535
_ROWS_WORTH_DECODING = 512  # of an average group; an estimate, from the bytes moved and the vector cores' rate


def _row_major(matrix: Tensor) -> Tensor:
    """CANN tells a transposed operand by its strides, even those of axes of size 1, which `contiguous` leaves alone."""
    strides = [math.prod(matrix.shape[axis + 1 :]) for axis in range(matrix.ndim)]
    return dense(matrix).as_strided(matrix.shape, strides)


def _column_major(matrix: Tensor) -> Tensor:
    return _row_major(matrix.mT).mT


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, group_list_type: int) -> Tensor:
    rows = len(x)
    ends = group_ends(group_list, group_list_type, rows)
    covered = int(ends[-1]) if ends.is_cpu else None
    ends = upload(ends, x.device)
    weight = _column_major(weight) if weight.mT.is_contiguous() else _row_major(weight)
    biases = None if bias is None else [dense(bias, torch.float16 if x.dtype == torch.float16 else torch.float32)]
    (y,) = _MATMUL([_row_major(x)], [weight], bias=biases, group_list=ends, split_item=3, group_type=0)
    # The vendor leaves the rows past the last group uninitialised.
    if covered is None:
        y.masked_fill_(torch.arange(rows, device=x.device).unsqueeze(-1) >= ends[-1], 0)
    elif covered < rows:
        y[covered:].zero_()
    return y


def _packed(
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
    x = dense(x)
    for columns, slab in decoded_slabs(codes, scales, code_format, block, x.dtype, axis=1):
        own_bias = None if bias is None else bias[:, columns]
        out.y[:, columns] = _matmul(x, slab.mT, own_bias, group_list, group_list_type)


def _packed_transposed(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    group_list: Tensor,
    group_list_type: int,
    out: Any,
) -> None:
    x = dense(x)
    for columns, slab in decoded_slabs(codes, scales, code_format, block, x.dtype, axis=2):
        out.y[:, columns] = _matmul(x, slab, None, group_list, group_list_type)


def _outer(x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    ends = upload(group_ends(group_list, group_list_type, len(weight)), x.device)
    return _MATMUL([_column_major(x)], [_row_major(weight)], group_list=ends, split_item=2, group_type=2)[0]


def _accumulate(main_grad: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int) -> None:
    ends = upload(group_ends(group_list, group_list_type, len(weight)), x.device)
    total = dense(main_grad, torch.float32)  # the only dtype that the vendor adds into
    # By position: the schema file and the binary name the first argument differently.
    _ADD(total.flatten(0, 1), dense(x.mT), dense(weight), ends)
    if total is not main_grad:
        main_grad.copy_(total)


def _size_limits(group_list: Spec, weight: Spec, x_axis: str, x_size: int) -> str | None:
    """`x_axis` is the one that is innermost in memory."""
    return (
        at_most("G", group_list.shape[0], _MAX_GROUPS)
        or at_most(x_axis, x_size, _MAX_INNER_AXIS)
        or at_most("N", weight.shape[-1], _MAX_INNER_AXIS)
    )


def _matmul_declines(x: Spec, weight: Spec, group_list: Spec) -> str | None:
    return _MATMUL.missing() or _size_limits(group_list, weight, "K", x.shape[1])


def _matmul_defers(x: Spec, group_list: Spec) -> str | None:
    """So short a product costs little more than writing it, and the pass that zeroes rows triples that traffic."""
    is_on_host = group_list.device is not None and group_list.device.type == "cpu"
    return None if is_on_host or x.shape[1] > 128 else "it would pass over the whole output of a short product again"


def _packed_declines(x: Spec, group_list: Spec) -> str | None:
    return (
        _MATMUL.missing() or at_most("G", group_list.shape[0], _MAX_GROUPS) or at_most("K", x.shape[1], _MAX_INNER_AXIS)
    )


def _packed_defers(x: Spec, group_list: Spec) -> str | None:
    """Triton's kernel decodes a weight for each tile of rows, but on the chip, and none of an empty group."""
    is_worth_it = x.shape[0] >= _ROWS_WORTH_DECODING * group_list.shape[0]
    return None if is_worth_it else "it would decode every weight through memory, for a few rows each"


def _outer_declines(x: Spec, weight: Spec, group_list: Spec) -> str | None:
    return _MATMUL.missing() or _size_limits(group_list, weight, "M", x.shape[0])


def _accumulate_declines(x: Spec, weight: Spec, group_list: Spec) -> str | None:
    return _ADD.missing() or one_of("x", x.dtype, *HALVES) or _size_limits(group_list, weight, "M", x.shape[0])


KERNELS = {
    "grouped_matmul": VendorKernel(_matmul, _matmul_declines, defers=_matmul_defers),
    "grouped_matmul_packed": VendorKernel(_packed, _packed_declines, defers=_packed_defers),
    "grouped_matmul_packed_transposed": VendorKernel(_packed_transposed, _packed_declines, defers=_packed_defers),
    "grouped_matmul_outer": VendorKernel(_outer, _outer_declines),
    "grouped_matmul_accumulate_": VendorKernel(_accumulate, _accumulate_declines),
}
