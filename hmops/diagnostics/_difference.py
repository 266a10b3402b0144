"""Where two tensors differ by more than rounding."""

import math
from dataclasses import dataclass

from torch import Tensor

from hmops.diagnostics._format import Layout
from hmops.diagnostics._rows import Rows, marked_rows, unravel
from hmops.reference.precision import wide


@dataclass(frozen=True)
class Difference:
    """Where one tensor or option differs.

    Attributes:
        name: The tensor or option.
        count: How many of its elements differ.
        rows: The token rows that those are in, if the tensor has token rows.
        detail: The worst element, in words.
    """

    name: str
    count: int
    rows: Rows | None
    detail: str

    def __str__(self) -> str:
        return f"{self.name}{f', {self.rows}' if self.rows else ''}: {self.detail}"


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance is {tolerance}, expected a finite number from 0")


def difference(
    name: str, marks: Tensor, tensors: dict[str, Tensor], layout: Layout, batch_dims: int
) -> Difference | None:
    """`tensors` are the two sides, by what the report calls them."""
    count = int(marks.sum())
    if not count:
        return None
    first, second = tensors.values()
    errors = (wide(first) - wide(second)).abs().nan_to_num(math.inf, math.inf).where(marks, -1)
    index = unravel(int(errors.argmax()), marks.shape)
    values = ", ".join(f"{side} {float(tensor[index]):.7g}" for side, tensor in tensors.items())
    detail = f"{count} of {marks.numel()} values differ, most at {list(index)}: {values}"
    return Difference(name, count, marked_rows(marks, layout, batch_dims), detail)
