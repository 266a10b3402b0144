"""Grouped matmul with weights in FP8 or FP4, decoded an expert at a time.

Codes and scales arrive as the bits that a checkpoint stores: codes as uint8, and scales as uint8 for e8m0 or as int32
for float32. So no device, transform or capture has to know an 8-bit float.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hmops.reference.grouped_matmul import each_group
from hmops.reference.precision import wide
from hmops.reference.stages import stage

CODES_PER_BYTE = {"e4m3": 1, "e2m1": 2}
FP4_BLOCK = (1, 32)


def _magnitudes(exponent_bits: int, mantissa_bits: int) -> list[float]:
    """Of every code whose sign bit is clear, in order. The first exponent is that of the subnormal numbers."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    return [
        ((exponent > 0) + step / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for step in range(steps)
    ]


_MAGNITUDES = {"e4m3": [*_magnitudes(4, 3)[:-1], math.nan], "e2m1": _magnitudes(2, 1)}
_E8M0 = [*(2.0 ** (byte - 127) for byte in range(255)), math.nan]


def code_values(codes: Tensor, code_format: str) -> Tensor:
    """[..., N, K] in float32. In FP4, an even k has a byte's low four bits."""
    magnitudes = torch.tensor(_MAGNITUDES[code_format], dtype=torch.float32, device=codes.device)
    indices = codes.int()
    if code_format == "e2m1":
        indices = torch.stack([indices % 16, indices // 16], -1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[indices]


def scale_values(scales: Tensor) -> Tensor:
    if scales.dtype == torch.int32:
        return scales.view(torch.float32)
    return torch.tensor(_E8M0, dtype=torch.float32, device=scales.device)[scales.int()]


def decode(codes: Tensor, scales: Tensor, code_format: str, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    """[..., N, K], as the weights are stored. The last block along either axis may be short."""
    values, factors = code_values(codes, code_format).to(dtype), scale_values(scales).to(dtype)
    for axis, size in zip((-2, -1), block, strict=True):
        factors = factors.index_select(axis, torch.arange(values.shape[axis], device=codes.device) // size)
    return values * factors


def grouped_matmul_packed(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    bias: Tensor | None,
    group_list: Tensor,
    group_list_type: int,
) -> Tensor:
    """y[rows of g] = x[rows of g] · W[g]ᵀ + bias[g], where W [G, N, K] is the decoded weight."""
    x = wide(x)
    y = x.new_zeros(len(x), codes.shape[1])
    for group, rows in each_group(group_list, group_list_type, len(x)):
        if rows.start < rows.stop:
            product = stage("Matmul", x[rows] @ decode(codes[group], scales[group], code_format, block, x.dtype).mT)
            y[rows] = stage("AddBias", product + (0 if bias is None else wide(bias[group])))
    return y


def grouped_matmul_packed_transposed(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    group_list: Tensor,
    group_list_type: int,
) -> Tensor:
    """y[rows of g] = x[rows of g] · W[g], which is the other product's gradient."""
    x = wide(x)
    y = x.new_zeros(len(x), codes.shape[2] * CODES_PER_BYTE[code_format])
    for group, rows in each_group(group_list, group_list_type, len(x)):
        if rows.start < rows.stop:
            y[rows] = stage("Matmul", x[rows] @ decode(codes[group], scales[group], code_format, block, x.dtype))
    return y
