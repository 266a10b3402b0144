"""Calls of the grouped matmul."""

import hmops
from hmops.reference.precision import wide_dtype
from hmops.testing._blocks import group_lists, sizes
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
