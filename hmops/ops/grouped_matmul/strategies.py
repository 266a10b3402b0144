"""Calls of the grouped matmul."""

import torch

import hmops
from hmops.reference.packed import CODES_PER_BYTE, FP4_BLOCK
from hmops.reference.precision import wide_dtype
from hmops.testing._blocks import group_lists, laid_out, sizes
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy


@call_strategy
def grouped_matmul(operands: Operands) -> Call:
    """Calls of `hmops.grouped_matmul`, of both group types and both types of list."""
    rows, inner, columns = operands.axes(3, volume=16)
    group_type, list_type = operands.choice(0, 2), operands.choice(0, 1)
    count = operands.draw(sizes(1, max(1, min(9, operands.max_size, 2**15 // max(1, inner * columns)))))
    groups = operands.draw(group_lists(rows, count, list_type))
    unused = slice(sum(groups) if list_type else groups[-1], None)
    bias = None
    if group_type == 2:
        x = operands.with_nan(operands.tensor(inner, rows), (..., unused))
        weight = operands.with_nan(operands.tensor(rows, columns), unused)
    else:
        x, weight = operands.with_nan(operands.tensor(rows, inner), unused), operands.tensor(count, inner, columns)
        if operands.flag():
            bias = operands.tensor(count, columns, dtype=operands.choice(operands.dtype, wide_dtype(operands.dtype)))
    options = {"group_list": operands.index_list(groups), "group_type": group_type, "group_list_type": list_type}
    return Call(hmops.grouped_matmul, x, weight, bias, **options)


@call_strategy
def grouped_matmul_packed(operands: Operands) -> Call:
    """Calls of `hmops.primitives.grouped_matmul_packed`, in both formats and with both kinds of scale."""
    rows, inner, columns = operands.axes(3, volume=16)
    code_format, list_type, generator = operands.choice(*CODES_PER_BYTE), operands.choice(0, 1), operands.generator()
    block = FP4_BLOCK if code_format == "e2m1" else operands.choice((128, 128), (32, 32), (2, 64), (3, 5))
    if code_format == "e2m1" or operands.flag():
        inner = 32 * -(-inner // 32)
    count = operands.draw(sizes(1, max(1, min(9, operands.max_size, 2**15 // max(1, inner * columns)))))
    groups = operands.draw(group_lists(rows, count, list_type))

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, (count, *shape), generator=generator, dtype=torch.int32)

    if code_format == "e2m1":
        codes, one = integers(0, 256, columns, inner // 2), 127 - 3
    else:  # all but NaN
        codes, one = integers(0, 0x7F, columns, inner) + 0x80 * integers(0, 2, columns, inner), 127 - 8
    scales = integers((one - 2) * 2**23, (one + 1) * 2**23, -(-columns // block[0]), -(-inner // block[1]))
    bits = [laid_out(operands.draw, t) for t in (codes.byte(), scales if operands.flag() else (scales >> 23).byte())]
    x = operands.with_nan(operands.tensor(rows, inner), slice(sum(groups) if list_type else groups[-1], None))
    bias = operands.tensor(count, columns, dtype=wide_dtype(operands.dtype)) if operands.flag() else None
    group_list = operands.indices(torch.tensor(groups, dtype=torch.int64))
    return Call(hmops.primitives.grouped_matmul_packed, x, *bits, code_format, block, bias, group_list, list_type)
