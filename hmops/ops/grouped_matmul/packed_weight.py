"""Frozen weights in FP8 or FP4, as DeepSeek's checkpoints store them."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import GetAttrKey

from hmops.core.checks import FLOATS, check_dtype, check_shape, check_tensor
from hmops.core.torch_glue.torch_internals import register_pytree_node
from hmops.kernels.interface import Spec
from hmops.ops.frozen import check_frozen
from hmops.reference import packed as reference
from hmops.reference.packed import CODES_PER_BYTE, FP4_BLOCK
from hmops.reference.precision import wide_dtype

_CODE_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.int8: "e2m1", torch.uint8: "e2m1"}
_SCALE_BITS = {torch.float32: torch.int32, torch.float8_e8m0fnu: torch.uint8}


class Bits(NamedTuple):
    """A packed weight as the primitives take it: their four arguments after x."""

    codes: Tensor
    scales: Tensor
    code_format: str
    block: tuple[int, ...]


class PackedWeight:
    """[G, N, K] weights in FP8 or FP4. They stand for a frozen [G, K, N] weight of `grouped_matmul` or `moe_experts`.

    It is a pytree of its two tensors, which it does not copy.

    Args:
        codes: [G, N, K] `float8_e4m3fn`, or [G, N, K/2] int8 or uint8 with two FP4 numbers in each byte.
        scales: [G, ⌈N/bn⌉, ⌈K/bk⌉], float32 or `float8_e8m0fnu`. Each multiplies a block of the codes.
        block: (bn, bk), which in FP4 is (1, 32).
    """

    def __init__(self, codes: Tensor, scales: Tensor, block: Sequence[int]) -> None:
        if not isinstance(block, (tuple, list)) or not all(map(_is_integer, block)):
            raise TypeError(f"PackedWeight: block is {block!r}, expected two integers")
        self.codes, self.scales, self.block = codes, scales, tuple([int(size) for size in block])
        self._check_types()
        check_blocks(codes, scales, _CODE_FORMATS[codes.dtype], self.block, prefix="PackedWeight: ")
        if scales.device != codes.device:
            raise ValueError(f"PackedWeight: scales is on {scales.device}, expected {codes.device} like codes")

    @property
    def shape(self) -> torch.Size:
        """[G, K, N], that of the weight that it stands for."""
        *groups, rows, row_bytes = self.codes.shape
        return torch.Size([*groups, row_bytes * CODES_PER_BYTE[_CODE_FORMATS[self.codes.dtype]], rows])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def bits(self) -> Bits:
        """Views of the two tensors as integers. It raises if a derivative of either is asked for."""
        self._check_types()  # a tree_map may have changed them
        check_frozen("PackedWeight: codes", self.codes)
        check_frozen("PackedWeight: scales", self.scales)
        scales = self.scales.view(_SCALE_BITS[self.scales.dtype])
        return Bits(self.codes.view(torch.uint8), scales, _CODE_FORMATS[self.codes.dtype], self.block)

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The whole [G, K, N] weight, rounded once. Its `.mT` is contiguous, as a checkpoint's weight is."""
        if dtype not in FLOATS:
            raise TypeError(f"PackedWeight.decode: dtype is {dtype}, expected {' or '.join(map(str, FLOATS))}")
        return reference.decode(*self.bits(), wide_dtype(dtype)).to(dtype).mT

    def __repr__(self) -> str:
        return f"PackedWeight(codes={self.codes!r}, scales={self.scales!r}, block={self.block})"

    def _check_types(self) -> None:
        check_tensor("PackedWeight", "codes", self.codes)
        check_tensor("PackedWeight", "scales", self.scales)
        check_dtype("PackedWeight: codes", self.codes, *_CODE_FORMATS)
        check_dtype("PackedWeight: scales", self.scales, *_SCALE_BITS)


def _is_integer(size: object) -> bool:
    return isinstance(size, (numbers.Integral, torch.SymInt)) and not isinstance(size, bool)


def check_blocks(
    codes: Spec | Tensor, scales: Spec | Tensor, code_format: str, block: Sequence[int], prefix: str = ""
) -> None:
    """There must be one scale for each block. The block is never inferred, since the last one may be short."""
    if len(block) != 2 or min(block) < 1:
        raise ValueError(f"{prefix}block is {tuple(block)}, expected two sizes of at least 1")
    check_shape(f"{prefix}codes", codes, ..., "N", "K")
    *groups, rows, row_bytes = codes.shape
    columns = row_bytes * CODES_PER_BYTE[code_format]
    if code_format == "e2m1" and tuple(block) != FP4_BLOCK:
        raise ValueError(f"{prefix}block is {tuple(block)}, expected {FP4_BLOCK} for FP4, which integer codes hold")
    if code_format == "e2m1" and columns % FP4_BLOCK[1]:
        raise ValueError(f"{prefix}codes has rows of {columns} FP4 numbers, expected a multiple of {FP4_BLOCK[1]}")
    check_shape(f"{prefix}scales", scales, *groups, -(-rows // block[0]), -(-columns // block[1]))


def _unflatten(leaves: Any, block: tuple[int, ...]) -> PackedWeight:
    """With no checks, for a pytree's leaves may be anything, such as vmap's axes."""
    weight = object.__new__(PackedWeight)
    (weight.codes, weight.scales), weight.block = leaves, block
    return weight


def _flatten_with_keys(weight: PackedWeight) -> tuple[list[tuple[Any, Any]], Any]:
    return [(GetAttrKey("codes"), weight.codes), (GetAttrKey("scales"), weight.scales)], weight.block


PackedWeight.__module__ = "hmops"  # the name that pickles hold
register_pytree_node(
    PackedWeight,
    lambda weight: ([weight.codes, weight.scales], weight.block),
    _unflatten,
    serialized_type_name="hmops.PackedWeight",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([PackedWeight])
