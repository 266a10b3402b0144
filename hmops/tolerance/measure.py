"""How far each element lies from the exact one, and how far it may."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hmops.tolerance.precision import Precision
from hmops.tolerance.rows import row_scale

_MARGIN = 4  # times a typical error


def errors(actual: Tensor, exact: Tensor) -> Tensor:
    """Absolute errors of a float tensor, in float64 on the CPU. A NaN or an infinity is right or infinitely wrong."""
    found, exact = actual.detach().cpu().double(), exact.double()
    distances = (found - exact).abs()
    if math.isfinite(distances.sum()):
        return distances
    # Overflow is rounding too: an infinity stands for any number beyond the dtype's largest.
    short_of_overflow = (torch.finfo(actual.dtype).max - found.sign() * exact).clamp(min=0)
    distances = torch.where(found.isinf(), short_of_overflow, distances)
    return distances.nan_to_num(math.inf, math.inf).masked_fill(found.isnan() & exact.isnan(), 0)


def tolerances(
    exact: Tensor, dtype: torch.dtype, precision: Precision, row_axes: Sequence[int], noise: Tensor | float = 0.0
) -> Tensor:
    """The error allowed in each element of a result of `dtype`. `noise` is the largest `noise_between` so far."""
    info, exact = torch.finfo(dtype), exact.double()
    last_rounding = info.eps / 2 * exact.abs().nan_to_num(0, 0)
    underflow = info.tiny * info.eps if dtype == torch.float16 else info.tiny  # others may flush subnormals
    return last_rounding + underflow + _MARGIN * (precision.total * row_scale(exact, row_axes) + noise)


def noise_between(noisy: Tensor, exact: Tensor, row_axes: Sequence[int]) -> Tensor:
    """How far a run under `NoisyArithmetic` has moved each row."""
    return row_scale(noisy.double() - exact.double(), row_axes)


def magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    return float(tensor.detach().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0
