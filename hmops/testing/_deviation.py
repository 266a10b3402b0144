"""How far a result lies from the expected one, and how far it may."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hmops.core.noise import Precision
from hmops.testing._flat import Mismatch, in_float64


@dataclass(frozen=True)
class Deviation:
    """The element of one output or gradient that comes nearest to its tolerance, or passes it furthest."""

    name: str
    is_gradient: bool
    error: float
    tolerance: float
    index: tuple[int, ...] = ()
    actual: float = 0.0
    expected: float = 0.0

    @property
    def ratio(self) -> float:
        """The share of the tolerance that is used. Above 1 is a failure."""
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0

    def __str__(self) -> str:
        return (
            f"{self.name} at {list(self.index)} is {self.actual:.9g}, expected {self.expected:.9g}: "
            f"an error of {self.error:.3g} against a tolerance of {self.tolerance:.3g}"
        )


def slack(precision: Precision, expected: Tensor) -> float:
    """The absolute error allowed in a well-conditioned result, before its one last rounding."""
    return 4 * (precision.arithmetic + precision.rounding) * magnitude(expected)


def magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    return float(tensor.detach().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def deviation(name: str, actual: Tensor, expected: Tensor, slack: float, is_gradient: bool = False) -> Deviation:
    """A float may be off by half a unit in its last place, plus `slack`. Integers, NaNs and infinities must match."""
    if actual.shape != expected.shape:
        raise Mismatch(f"{name} has shape {list(actual.shape)}, expected {list(expected.shape)}")
    if actual.numel() == 0:
        return Deviation(name, is_gradient, 0.0, 0.0)
    found, wanted = in_float64(actual).flatten(), in_float64(expected).flatten()
    if actual.is_floating_point():
        info = torch.finfo(actual.dtype)
        a, b = found.clamp(-info.max, info.max), wanted.clamp(-info.max, info.max)  # overflow is rounding too
        errors = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(a.isnan() & b.isnan(), 0)
        errors = errors.masked_fill(wanted.isinf() & (found != wanted), math.inf)
        smallest = info.tiny * info.eps if actual.dtype == torch.float16 else info.tiny  # others may flush subnormals
        tolerances = b.abs().nan_to_num(0) * (info.eps / 2) + (slack + smallest)
        worst = int((errors / tolerances).argmax())
        error, tolerance = float(errors[worst]), float(tolerances[worst])
    else:
        worst = int((found != wanted).byte().argmax())
        error, tolerance = float(abs(int(found[worst]) - int(wanted[worst]))), 0.0
    index = tuple(worst // math.prod(actual.shape[axis + 1 :]) % size for axis, size in enumerate(actual.shape))
    return Deviation(name, is_gradient, error, tolerance, index, float(found[worst]), float(wanted[worst]))


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike torch.equal, this holds NaN equal to itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.detach().view(integers), b.detach().view(integers))
