"""Where two tensors differ by more than rounding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hmops.diagnostics._format import Layout
from hmops.diagnostics._rows import Rows, across_rows, by_row, marked_rows, unravel
from hmops.reference.precision import wide

# Of a row's largest magnitude: two units in the last place of a narrow dtype, or a long sum's error in a wide one.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-4, torch.float64: 1e-10}


@dataclass(frozen=True)
class Difference:
    """`count` elements of `name` differ, in the token rows `rows`. `detail` tells of the worst one."""

    name: str
    count: int
    rows: Rows | None
    detail: str

    def __str__(self) -> str:
        return f"{self.name}{f', {self.rows}' if self.rows else ''}: {self.detail}"


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance is {tolerance}, expected a finite number from 0")


def mismatches(
    actual: Tensor, expected: Tensor, layout: Layout, tolerance: float | None, noise: Tensor | None = None
) -> Tensor:
    """Marks what differs. `noise` allows for what rounding alone can do to each row, as when a sum cancels."""
    if not (actual.is_floating_point() and expected.is_floating_point() and actual.numel()):
        return actual != expected
    coarser = max(actual.dtype, expected.dtype, key=lambda dtype: torch.finfo(dtype).eps)
    limits, a, e = torch.finfo(coarser), wide(actual), wide(expected)
    allowed = (_TOLERANCES.get(coarser, 2 * limits.eps) if tolerance is None else tolerance) * _row_scale(
        e, layout, 0.5
    )
    if tolerance is None:
        allowed = allowed + max(limits.tiny * limits.eps, torch.finfo(e.dtype).tiny)  # some chips flush subnormals
        if noise is not None:
            allowed = allowed + noise
    # Whether a sum of infinities is NaN depends on its order, so NaN agrees with anything that is not finite.
    both_lost = (a.isnan() & ~e.isfinite()) | (e.isnan() & ~a.isfinite())
    return ~((a == e) | ((a - e).abs() <= allowed) | both_lost)


def rounding_allowance(result: Tensor, exact: Tensor, layout: Layout) -> Tensor:
    """From the error that `result` has beyond its last rounding. That is a single draw, hence the margins."""
    error = ((wide(result) - exact).abs() - torch.finfo(result.dtype).eps * exact.abs()).clamp(min=0)
    return 8 * _row_scale(error, layout, 0.9)


def noise_allowance(noisy: Tensor, exact: Tensor, layout: Layout) -> Tensor:
    return 4 * _row_scale(noisy - exact, layout, 0.5)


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


def _row_scale(tensor: Tensor, layout: Layout, quantile: float) -> Tensor:
    """Each row's largest finite magnitude, but at least a typical row's. One huge row so hides no other row's error."""
    axes = layout.row_axes or tuple(range(tensor.ndim - 1))
    largest = by_row(tensor.abs().nan_to_num(0, 0), axes).amax(1)
    typical = largest.kthvalue(math.ceil(quantile * len(largest))).values
    return across_rows(largest.maximum(typical), tensor.shape, axes)
