"""Tensors that are read from safetensors files only when transformers' loader indexes them.

The loader asks each rank for its own part of a tensor. Nothing maps a file, so only what was asked for is in memory.
"""

import collections
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hmops.integrations.transformers.packed_experts import CODE_BITS, SCALE_BITS
from hmops.ops.grouped_matmul.packed_weight import PackedWeight

_DECODED_AT_ONCE = 2**20  # elements

# What each of safetensors' dtypes means for codes, and for scales. A 16-bit scale is exact in float32.
CODE_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.int8}
SCALE_DTYPES = dict.fromkeys(["F32", "BF16", "F16"], torch.float32) | dict.fromkeys(
    ["F8_E8M0", "U8"], torch.float8_e8m0fnu
)
BITS_NAMES = {torch.uint8: "U8", torch.int8: "I8", torch.int32: "I32"}


def _open(file: str) -> Any:
    try:
        return safe_open(file, framework="pt", backend="pread")
    except SafetensorError as error:
        raise OSError(f"load: {file} is damaged, or was not fully copied: {error}") from error


class Lazy:
    """The interface of a safetensors slice. An index is `...`, or a slice for each axis."""

    dtype_name: str
    shape: tuple[int, ...]

    def get_dtype(self) -> str:
        return self.dtype_name

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        raise NotImplementedError


@dataclass
class Stored(Lazy):
    """A tensor as it is in its file."""

    file: str
    name: str
    dtype_name: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Tensor:
        with _open(self.file) as file:
            tensor = file.get_tensor(self.name)
        return tensor if index is ... else tensor[index].clone()


def read_headers(files: Iterable[str]) -> dict[str, Stored]:
    tensors = {}
    for path in files:
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                header = file.get_slice(name)
                tensors[name] = Stored(path, name, header.get_dtype(), tuple(header.get_shape()))
    return tensors


@dataclass
class Sharded(Stored):
    """A tensor of a distributed checkpoint, of which each rank has written a block."""

    blocks: list[tuple[list[int], Stored]]  # each with its offsets

    def __getitem__(self, index: Any) -> Tensor:
        whole = None
        for offsets, block in self.blocks:
            values = block[...]
            whole = values.new_empty(self.shape) if whole is None else whole
            whole[tuple(slice(start, start + size) for start, size in zip(offsets, block.shape, strict=True))] = values
        assert whole is not None
        return whole if index is ... else whole[index].clone()


def read_sharded_headers(files: Iterable[str]) -> dict[str, Stored]:
    """Of the files that `save_pretrained(distributed_checkpoint=True)` writes."""
    found = collections.defaultdict(list)
    for path in files:
        with _open(path) as file:
            places = json.loads(file.metadata()["DCP_SHARDING_INFO"])
        for name, block in read_headers([path]).items():
            found[name].append((places[name]["saved_offsets"], block))
    tensors: dict[str, Stored] = {}
    for name, blocks in found.items():
        first = blocks[0][1]
        shape = tuple(max(at[axis] + block.shape[axis] for at, block in blocks) for axis in range(len(first.shape)))
        if sum(math.prod(block.shape) for _, block in blocks) != math.prod(shape):
            raise ValueError(f"load: the ranks' files do not add up to {name}: one is missing, or is from another save")
        tensors[name] = Sharded(first.file, name, first.dtype_name, shape, blocks)
    return tensors


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A byte is reinterpreted, and a wider number converted."""
    return tensor.view(dtype) if dtype.itemsize == 1 else tensor.to(dtype)


@dataclass
class Decoded(Lazy):
    """A packed matrix, in float32. The loader rounds it to the model's dtype."""

    codes: Stored
    scales: Stored
    block: tuple[int, int]
    shape: tuple[int, ...]
    dtype_name: str = "F32"

    def __getitem__(self, index: Any) -> Tensor:
        codes = as_dtype(self.codes[...], CODE_DTYPES[self.codes.dtype_name])
        scales = as_dtype(self.scales[...], SCALE_DTYPES[self.scales.dtype_name])
        blocks = max(1, _DECODED_AT_ONCE // (self.block[0] * self.shape[1]))
        rows = blocks * self.block[0]
        weight = torch.empty(self.shape, dtype=torch.float32, device=codes.device)
        for out, some_codes, some_scales in zip(
            weight.split(rows), codes.split(rows), scales.split(blocks), strict=True
        ):
            out.copy_(PackedWeight(some_codes[None], some_scales[None], self.block).decode()[0].mT)
        return weight if index is ... else weight[index].clone()


def joined_block(block: tuple[int, int], rows: int) -> tuple[int, int]:
    """The block of gate and up, of `rows` each, once joined. No block may straddle the two."""
    return math.gcd(block[0], rows), block[1]


def refine_scales(scales: Tensor, repeats: int, rows: int) -> Tensor:
    """One matrix's scales, for `rows` blocks that are `repeats` times lower."""
    return scales.repeat_interleave(repeats, 0)[:rows] if repeats > 1 else scales


class Stacked(Lazy):
    """The bits of all experts' codes, or of their scales: [E, parts · rows, columns].

    `parts[e]` has expert e's matrices, which are gate and up, or down alone.
    """

    def __init__(self, parts: Sequence[Sequence[Stored]], dtype: torch.dtype, rows: int, repeats: int = 1) -> None:
        self.parts, self.stored_dtype, self.rows, self.repeats = parts, dtype, rows, repeats
        self.bits_dtype = (CODE_BITS | SCALE_BITS)[dtype]
        self.dtype_name = BITS_NAMES[self.bits_dtype]
        self.shape = (len(parts), len(parts[0]) * rows, parts[0][0].shape[1])

    def __getitem__(self, index: Any) -> Tensor:
        chosen, rows, columns = (slice(None),) * 3 if index is ... else index
        experts = self.parts[chosen]
        stack = torch.empty(len(experts), *self.shape[1:], dtype=self.bits_dtype, device="cpu")
        by_file = collections.defaultdict(list)
        for expert, parts in zip(stack, experts, strict=True):
            for out, part in zip(expert.split(self.rows), parts, strict=True):
                by_file[part.file].append((out, part.name))
        for path, wanted in by_file.items():
            with _open(path) as file:
                for out, name in wanted:
                    bits = as_dtype(file.get_tensor(name), self.stored_dtype).view(self.bits_dtype)
                    out.copy_(refine_scales(bits, self.repeats, self.rows))
        return stack[:, rows, columns].contiguous()
