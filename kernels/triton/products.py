"""Launching matrix products. An operand is [samples, planes, rows, columns], as device/grouped_matmul.py explains.

One axis of each product counts tokens. No tile depends on it, so that one binary serves every count.
"""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.triton.chips import USUAL_TOKENS, Chip, cover, fit, floor_power, square_side, tile_count
from hmops.kernels.triton.device import grouped_matmul as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import distinct, samples_of, step

_LONGEST_SUM = 4096  # tokens in one part of a plain product: the error of a running sum grows with its length
_SHORTEST_PART = 2  # in steps of a tile's depth
_RUN = 256


def terms_of(matrix: Tensor, activations: Tensor) -> Tensor:
    """[samples, rows, columns] as an operand: beside bfloat16 `activations`, in bfloat16 terms that add up to it."""
    if activations.dtype != torch.bfloat16 or matrix.dtype == torch.bfloat16:
        return matrix.unsqueeze(1)
    matrix = distinct(matrix)
    chip, (samples, tokens, width) = chip_for(matrix), matrix.shape
    terms = activations.new_empty((samples, tokens, 3, 16 * tile_count(width, 16)))
    elements = chip.vector_elements(64)
    columns = min(cover(width, 16), elements)
    rows = elements // columns
    grid = (min(chip.vector_programs, samples * tile_count(tokens, rows) * tile_count(width, columns)),)
    launch(device.split, grid, terms, *samples_of(matrix), samples, tokens, width, terms.shape[3], rows, columns)
    return terms.narrow(3, 0, width).transpose(1, 2)


def _operand(name: str, matrix: Tensor, terms: int) -> dict[str, Any]:
    """It is copied if neither its rows nor its columns are contiguous."""
    transposed = matrix.stride(3) != 1 and matrix.stride(2) == 1 and matrix.shape[2:] != (1, 1)
    if not transposed and matrix.stride(3) != 1 and matrix.shape[3] != 1:
        matrix = distinct(matrix).contiguous()
    return {
        name: matrix,
        f"{name}_sample_stride": step(matrix, 0),
        f"{name}_plane_stride": step(matrix, 1),
        f"{name}_stride": matrix.stride(3 if transposed else 2),
        f"{name.upper()}_TERMS": terms,
        f"{name.upper()}_TRANSPOSED": transposed,
    }


def _tiles(
    chip: Chip, a: Tensor, b: Tensor, b_terms: int, rows: int, depth: int, area: int | None = None
) -> dict[str, int]:
    """`area` bounds a result that passes through the smaller vector memory, as an operand that is widened does."""
    widens = a.dtype != b.dtype
    is_wide = widens or a.dtype == torch.float32
    most = chip.accumulator_bytes // 4
    area = min(area or most, most, chip.wide_area if is_wide else most)
    rows = fit(rows, square_side(area))
    columns = fit(b.shape[3], min(area // rows, chip.widest(is_wide)))
    deepest = chip.operand_bytes // (2 * (rows * a.shape[1] + columns * b_terms) * (4 if is_wide else 2))
    if deepest < 32 and not is_wide:  # split operands would crowd the sums out of the registers
        columns = max(16, columns // 2)
    deepest = min(deepest, chip.wide_depth if is_wide else chip.narrow_depth)
    if widens:
        deepest = min(deepest, chip.vector_elements(24) // max(rows, columns))
    return {"ROWS": rows, "COLUMNS": columns, "DEPTH": fit(depth, floor_power(deepest))}


def _is_stored_in_halves(y: Tensor, tiles: dict[str, int]) -> bool:
    return tiles["ROWS"] * tiles["COLUMNS"] * y.element_size() > chip_for(y).result_bytes


def _count(tiles: dict[str, int], rows: int, columns: int) -> int:
    return tile_count(rows, tiles["ROWS"]) * tile_count(columns, tiles["COLUMNS"])


def _cut(depth: int, parts: int, tiles: dict[str, int]) -> tuple[int, int]:
    """At most `parts` parts of whole steps, none of them empty, and the depth of each."""
    part_depth = tiles["DEPTH"] * max(_SHORTEST_PART, tile_count(depth, parts * tiles["DEPTH"]))
    return tile_count(depth, part_depth), part_depth


def matrix_grid(chip: Chip, tiles: int, samples: int) -> tuple[int, int]:
    programs = min(chip.matrix_programs, tiles)
    return programs, min(samples, tile_count(chip.matrix_programs, programs))


def by_rows(
    y: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, group_list: Tensor | None = None, sizes: bool = False
) -> None:
    """y = a · b, summed wide and rounded once, whatever the three dtypes. a's rows are the tokens.

    With a list, b's planes are the groups. The order of summation does not depend on the number of tokens.
    """
    chip, (samples, tokens, columns), depth = chip_for(y), y.shape, a.shape[3]
    groups, b_terms = (1, b.shape[1]) if group_list is None else (b.shape[1], 1)
    tiles = _tiles(chip, a, b, b_terms, USUAL_TOKENS, depth, None if bias is None else chip.vector_elements(24))
    wanted = chip.parts_to_fill(_count(tiles, USUAL_TOKENS, columns)) if group_list is None else 1
    parts, part_depth = _cut(depth, wanted, tiles)
    sums = y if parts == 1 else y.new_empty((samples, parts, tokens, columns), dtype=torch.float32)
    ragged = (groups - 1) * tiles["ROWS"]  # each group may end inside a tile
    launch(
        device.grouped_rows, matrix_grid(chip, parts * _count(tiles, tokens + ragged, columns), samples), y=sums,
        **_operand("a", a, a.shape[1]), **_operand("b", b, b_terms), bias=bias,
        bias_sample_stride=0 if bias is None else step(bias, 0), group_list=group_list, samples=samples, groups=groups,
        tokens=tokens, columns=columns, depth=depth, parts=parts, part_depth=part_depth, SIZES=sizes, **tiles,
        IN_HALVES=_is_stored_in_halves(sums, tiles),
    )  # fmt: skip
    if parts > 1:
        y.copy_(sums.sum(1))


def by_groups(
    y: Tensor, a: Tensor, b: Tensor, group_list: Tensor | None, sizes: bool, accumulate: bool = False
) -> None:
    """y[:, g] = a[part g of its columns] · b[part g of its rows], or that added to y[:, g]."""
    chip, rows = chip_for(y), a.shape[2]
    is_sum = rows == 1  # such as a bias's gradient: its tile is small enough to be summed with care
    area = chip.vector_elements(96) if is_sum else chip.vector_elements(24) if accumulate else None
    tiles = _tiles(chip, a, b, 1, rows, USUAL_TOKENS, area)
    options = {"SIZES": sizes, "ACCUMULATE": accumulate, "RUN": _RUN if is_sum else None}
    _outer(y, a, b, tiles, group_list=group_list, part_depth=0, **options)


def over_tokens(y: Tensor, a: Tensor, b: Tensor) -> None:
    """y = a · b, whose depth is the tokens. Programs sum parts of it, and torch adds those up, in a fixed order."""
    chip, (samples, rows, columns), tokens = chip_for(y), y.shape, a.shape[3]
    if chip.needs_transposing(cover(rows, 16), columns):
        return over_tokens(y.mT, b.mT, a.mT)
    tiles = _tiles(chip, a, b, b.shape[1], rows, USUAL_TOKENS)
    wanted = max(chip.parts_to_fill(samples * _count(tiles, rows, columns)), tile_count(tokens, _LONGEST_SUM))
    parts, part_depth = _cut(tokens, wanted, tiles)
    is_direct = parts == 1 and y.dtype == torch.float32 and y.stride(2) == 1  # a narrow y would need its own binary
    sums = y.unsqueeze(1) if is_direct else y.new_empty((samples, parts, rows, columns), dtype=torch.float32)
    _outer(sums, a, b, tiles, group_list=None, part_depth=part_depth, SIZES=False, ACCUMULATE=False, RUN=None)
    if not is_direct:
        y.copy_(sums.sum(1) if parts > 1 else sums[:, 0])


def _outer(y: Tensor, a: Tensor, b: Tensor, tiles: dict[str, int], **arguments: Any) -> None:
    samples, groups, rows, columns = y.shape
    if tiles["ROWS"] <= 64:
        tiles = tiles | {"DEPTH": min(tiles["DEPTH"], chip_for(y).low_depth)}
    launch(
        device.grouped_outer, matrix_grid(chip_for(y), groups * _count(tiles, rows, columns), samples), y=y,
        y_plane_stride=y.stride(1), y_stride=y.stride(2), **_operand("a", a, a.shape[1]),
        **_operand("b", b, b.shape[1]), samples=samples, groups=groups, rows=rows, columns=columns, tokens=a.shape[3],
        **arguments, **tiles, IN_HALVES=_is_stored_in_halves(y, tiles),
    )  # fmt: skip
