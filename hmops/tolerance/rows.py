"""Errors are measured row by row, so that one huge token hides no other's error."""

import math
from collections.abc import Sequence

from torch import Tensor

from hmops.core.primitive import Primitive


def token_axes(primitive: Primitive, name: str, ndim: int, anchor_ndim: int, batch_dims: int) -> tuple[int, ...]:
    """The axes that count tokens in the input or output `name` of a call, vmap's included. A weight has none."""
    facts, has_rows = primitive.facts, name in primitive.row_inputs | primitive.row_outputs
    leading = tuple(range(anchor_ndim - primitive.row_ndim if has_rows else batch_dims))
    if position := facts.position(name, *facts.tokens):
        return (*leading, ndim + position)
    return leading if has_rows and not facts.tokens else ()


def row_scale(tensor: Tensor, row_axes: Sequence[int]) -> Tensor:
    """Each row's largest finite magnitude, or the median row's if that is more. It broadcasts against `tensor`.

    Rows are numbered across `row_axes`, or if there are none, across all axes but the last.
    """
    largest = tensor.abs().nan_to_num(0, 0)
    if within_a_row := [axis for axis in range(tensor.ndim) if axis not in (row_axes or range(tensor.ndim - 1))]:
        largest = largest.amax(within_a_row, keepdim=True)
    return largest.maximum(largest.flatten().kthvalue(math.ceil(largest.numel() / 2)).values)
