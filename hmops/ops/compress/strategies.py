"""Calls of the compressor."""

import torch

import hmops
from hmops.testing._blocks import group_lists
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy


@call_strategy
def dsa_compress(operands: Operands) -> Call:
    """Calls of `hmops.dsa_compress`: packed or in batch rows, with overlap or without."""
    length, width = operands.axes(2)
    ratio, overlap, batch = operands.choice(2, 1, 3, 4, 17), operands.flag(), operands.choice(1, 2, 3)
    packs = operands.flag()
    length -= length % ratio if packs and batch > 1 else 0  # else the documents could own more entries than fit
    shape = batch, length, width * (1 + overlap)
    kv, gate = operands.tensor(*shape), operands.tensor(*shape, at_most=8)
    bias, ends = operands.parameter(ratio, shape[2], at_most=8), None
    if packs:
        listed = operands.draw(group_lists(batch * length, operands.choice(1, 2, 4)))
        padding = (torch.arange(batch * length) >= listed[-1]).view(batch, length)
        kv, gate, ends = operands.with_nan(kv, padding), operands.with_nan(gate, padding), operands.index_list(listed)
    return Call(hmops.dsa_compress, kv, gate, bias, ends, overlap=overlap)
