"""Decoding a packed weight for the vendor's product: A2 and A3 multiply neither FP8 nor FP4.

It goes by slabs, each a few output columns of every group. A few whole groups would need to know on the host where
their rows begin. Tables are worked out on the device, since a graph could not hold their upload.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.packed import CODES_PER_BYTE

_SLAB_COLUMNS = 256  # a tile of the cube's
_DECODED_AT_ONCE = 2**25  # weights, each with 8 bytes of temporaries


def decoded_slabs(
    codes: Tensor, scales: Tensor, code_format: str, block: Sequence[int], dtype: torch.dtype, axis: int
) -> Iterator[tuple[slice, Tensor]]:
    """Each range along `axis` of [G, N, K], 1 or 2, with that part of the weight. Ranges are whole blocks."""
    table, size = _values_of_bytes(code_format, codes.device), block[axis - 1]
    codes_per_entry = CODES_PER_BYTE[code_format] if axis == 2 else 1
    length, width = codes.shape[axis] * codes_per_entry, max(1, _SLAB_COLUMNS // size) * size
    for start in range(0, length, width):
        count = min(width, length - start)
        part = codes.narrow(axis, start // codes_per_entry, count // codes_per_entry)
        part_scales = scales.narrow(axis, start // size, -(-count // size))
        slab = codes.new_empty((*part.shape[:2], part.shape[2] * table.shape[1]), dtype=dtype)
        groups = max(1, _DECODED_AT_ONCE // max(1, slab[0].numel()))
        for first in range(0, len(slab), groups):
            few = slice(first, first + groups)
            slab[few] = _decode(part[few], part_scales[few], table, block)
        yield slice(start, start + count), slab


def _decode(codes: Tensor, scales: Tensor, table: Tensor, block: Sequence[int]) -> Tensor:
    values = F.embedding(codes.int(), table).flatten(2)
    rows, columns = values.shape[1:]
    height, width = min(block[0], rows), min(block[1], columns)
    if rows % height or columns % width:
        values = F.pad(values, (0, -columns % width, 0, -rows % height))
    values.unflatten(2, (-1, width)).unflatten(1, (-1, height)).mul_(_scale_values(scales)[:, :, None, :, None])
    return values[:, :rows, :columns]


def _scale_values(bits: Tensor) -> Tensor:
    if bits.dtype == torch.int32:
        return bits.view(torch.float32)
    exponents = bits.int()
    # The first bit of the mantissa makes the least one subnormal, and the greatest NaN.
    return (exponents * 2**23 + ((exponents == 0) | (exponents == 255)).int() * 2**22).view(torch.float32)


def _values_of_bytes(code_format: str, device: torch.device) -> Tensor:
    """[256, codes in a byte], in float32."""
    if code_format == "e2m1":
        values = _small_floats(2, 1, device)
        return torch.stack([values.expand(16, 16), values.unsqueeze(1).expand(16, 16)], -1).view(256, 2)
    values = _small_floats(4, 3, device)
    return values.masked_fill(values.abs() > 448, torch.nan).unsqueeze(1)


def _small_floats(exponent_bits: int, mantissa_bits: int, device: torch.device) -> Tensor:
    """The value of each code of a format with a sign, subnormal numbers and no infinity."""
    bias = 2 ** (exponent_bits - 1) - 1
    codes = torch.arange(2 ** (exponent_bits + mantissa_bits), dtype=torch.int32, device=device)
    normal = (codes * 2 ** (23 - mantissa_bits) + (127 - bias) * 2**23).view(torch.float32)
    magnitudes = torch.where(codes < 2**mantissa_bits, codes.float() * 2.0 ** (1 - bias - mantissa_bits), normal)
    return torch.cat([magnitudes, -magnitudes])
