"""Two results of which neither is exact, such as those of two chips, each after its own earlier roundings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hmops.reference.precision import wide
from hmops.tolerance.rows import row_scale

# Of a row's largest magnitude: two units in the last place of a narrow dtype, or a long sum's error in a wide one.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-4, torch.float64: 1e-10}


def mismatches_between_runs(first: Tensor, second: Tensor, row_axes: Sequence[int], tolerance: float | None) -> Tensor:
    """Marks what differs by more than `tolerance` times its row's scale in `second`. None goes by the coarser dtype."""
    if not (first.is_floating_point() and second.is_floating_point() and first.numel()):
        return first != second
    coarser = max(first.dtype, second.dtype, key=lambda dtype: torch.finfo(dtype).eps)
    limits, a, b = torch.finfo(coarser), wide(first), wide(second)
    if tolerance is None:
        underflow = max(limits.tiny * limits.eps, torch.finfo(b.dtype).tiny)  # some chips flush subnormals
        allowed = _TOLERANCES.get(coarser, 2 * limits.eps) * row_scale(b, row_axes) + underflow
    else:
        allowed = tolerance * row_scale(b, row_axes)
    return ~((a == b) | ((a - b).abs() <= allowed) | agree_as_nan(a, b))


def agree_as_nan(a: Tensor, b: Tensor) -> Tensor:
    """Whether a sum of infinities is NaN depends on its order, so NaN agrees with anything that is not finite."""
    return (a.isnan() & ~b.isfinite()) | (b.isnan() & ~a.isfinite())
