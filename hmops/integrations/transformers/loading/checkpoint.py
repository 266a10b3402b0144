"""From the headers of a packed checkpoint to the state dict that the model loads. Nothing here reads a weight."""

import collections
import re
from dataclasses import dataclass
from typing import NoReturn

from hmops.integrations.transformers.loading.tensors import (
    CODE_DTYPES,
    SCALE_DTYPES,
    Decoded,
    Lazy,
    Stacked,
    Stored,
    joined_block,
)
from hmops.integrations.transformers.packed_experts import CODES, SCALES
from hmops.reference.packed import FP4_BLOCK

SCALE_NAMES = ("weight_scale_inv", "scale")  # V3's, which multiplies despite its name, and V4's

# What a checkpoint may call the matrices of an expert that each of the model's weights joins.
_SPELLINGS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
)
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")


@dataclass
class Naming:
    """How the checkpoint names an expert's tensors, and so how they are saved again."""

    matrices: dict[str, tuple[str, ...]]
    scale: str


@dataclass
class Checkpoint:
    tensors: dict[str, Lazy]
    block: tuple[int, int]  # of FP8
    naming: Naming


def refuse(reason: str) -> NoReturn:
    raise ValueError(f"load: {reason}")


def is_fp8(tensor: Stored) -> bool:
    return tensor.dtype_name.startswith("F8")


def unpack_headers(stored: dict[str, Stored], block: tuple[int, int]) -> Checkpoint:
    """Routed experts are stacked, under the names that packed experts have. Other packed weights are decoded."""
    tensors = _pair_with_scales(stored, block)
    naming = Naming(_SPELLINGS[0], SCALE_NAMES[0])
    layers: dict[str, dict[str, Lazy]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _EXPERT.fullmatch(name):
            layers[match[1]][name] = tensor
    for prefix, weights in layers.items():
        if packed := next((weight for weight in weights.values() if isinstance(weight, Decoded)), None):
            matrix = packed.codes.name.split(".")[-2]
            spelling = _SPELLINGS[matrix in ("w1", "w2", "w3")]
            naming = Naming(spelling, packed.scales.name.rpartition(".")[2])
            experts = 1 + max(int(name.split(".")[-3]) for name in weights)
            for weight, matrices in spelling.items():
                names = [[f"{prefix}.{expert}.{matrix}.weight" for matrix in matrices] for expert in range(experts)]
                tensors[f"{prefix}.{weight}{CODES}"], tensors[f"{prefix}.{weight}{SCALES}"] = _stack(names, tensors)
    return Checkpoint(tensors, block, naming)


def _pair_with_scales(stored: dict[str, Stored], block: tuple[int, int]) -> dict[str, Lazy]:
    tensors: dict[str, Lazy] = dict(stored)
    for name, scales in stored.items():
        stem, _, leaf = name.rpartition(".")
        if leaf == "weight_scale_inv" or (leaf == "scale" and len(scales.shape) == 2):  # mHC has a scale of its own
            if f"{stem}.weight" not in stored:
                refuse(f"{stem}.weight is missing, though its scale {name} is there")
            tensors[f"{stem}.weight"] = _decoded(stored[f"{stem}.weight"], scales, block)
            del tensors[name]
    for name, tensor in tensors.items():
        is_weight = name.endswith(".weight")
        if isinstance(tensor, Stored) and is_weight and (is_fp8(tensor) or tensor.dtype_name in CODE_DTYPES):
            scale_names = [name.removesuffix("weight") + leaf for leaf in SCALE_NAMES]
            for scale_name in scale_names:
                if scale_name in stored:  # and no matrix
                    _decoded(tensor, stored[scale_name], block)
            refuse(f"{name} is packed ({tensor.dtype_name}), but its scale, {' or '.join(scale_names)}, is missing")
    for name, tensor in tensors.items():
        if isinstance(tensor, Stored) and is_fp8(tensor):
            refuse(f"{name} is {tensor.dtype_name}, but only matrices named `weight` and their scales may be packed")
    return tensors


def _decoded(codes: Stored, scales: Stored, fp8_block: tuple[int, int]) -> Decoded:
    if codes.dtype_name not in CODE_DTYPES or len(codes.shape) != 2:
        refuse(f"{codes.name} has the scale {scales.name}, but is {_describe(codes)}, not a matrix of F8_E4M3 or I8")
    if scales.dtype_name not in SCALE_DTYPES:
        refuse(f"{scales.name} is {scales.dtype_name}, expected F32 or F8_E8M0")
    rows, row_bytes = codes.shape
    block, columns = (fp8_block, row_bytes) if is_fp8(codes) else (FP4_BLOCK, 2 * row_bytes)
    if not is_fp8(codes) and columns % block[1]:
        refuse(f"{codes.name} has rows of {columns} FP4 numbers, expected a multiple of {block[1]}")
    expected = (-(-rows // block[0]), -(-columns // block[1]))
    if scales.shape != expected:
        refuse(
            f"{scales.name} has shape {list(scales.shape)}, expected {list(expected)}: "
            f"one scale for each block of {list(block)} in {codes.name}, which is {[rows, columns]}"
        )
    return Decoded(codes, scales, block, (rows, columns))


def _stack(names: list[list[str]], tensors: dict[str, Lazy]) -> tuple[Stacked, Stacked]:
    """The codes and scales of these matrices, which are taken out of `tensors`."""
    experts = [[_take_packed(name, tensors) for name in expert] for expert in names]
    first = experts[0][0]
    for matrix in (matrix for expert in experts for matrix in expert):
        for tensor, model in ((matrix.codes, first.codes), (matrix.scales, first.scales)):
            if _describe(tensor) != _describe(model):
                refuse(f"{tensor.name} is {_describe(tensor)}, expected {_describe(model)} like {model.name}")

    rows, scale_rows, repeats = first.shape[0], first.scales.shape[0], 1
    if len(names[0]) > 1:
        height = joined_block(first.block, rows)[0]
        scale_rows, repeats = rows // height, first.block[0] // height
    codes = [[matrix.codes for matrix in expert] for expert in experts]
    scales = [[matrix.scales for matrix in expert] for expert in experts]
    return (
        Stacked(codes, CODE_DTYPES[first.codes.dtype_name], rows),
        Stacked(scales, SCALE_DTYPES[first.scales.dtype_name], scale_rows, repeats),
    )


def _take_packed(name: str, tensors: dict[str, Lazy]) -> Decoded:
    matrix = tensors.pop(name, None)
    if not isinstance(matrix, Decoded):
        refuse(f"{name} {'is missing' if matrix is None else 'has no scale'}, but the layer's experts are packed")
    return matrix


def _describe(tensor: Stored) -> str:
    return f"{tensor.dtype_name} {list(tensor.shape)}"
