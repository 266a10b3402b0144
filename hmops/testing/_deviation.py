"""A result's worst element."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hmops.testing._flat import Mismatch
from hmops.tolerance import errors


@dataclass(frozen=True)
class Deviation:
    """The element of one output or gradient that comes nearest to its tolerance, or passes it furthest.

    Attributes:
        name: Which result it is in, such as "output 0" or "the gradient of x".
        is_gradient: Whether that result is a gradient, or a gradient's tangent.
        error: The absolute error.
        tolerance: The absolute error that is allowed there.
        index: The element's position.
        actual: What the kernel gave.
        expected: What the reference gave.
    """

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


def check_alike(name: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise Mismatch(f"{name} has shape {list(actual.shape)}, expected {list(expected.shape)}")
    if actual.is_floating_point() != expected.is_floating_point():
        raise Mismatch(f"{name} has dtype {actual.dtype}, but the reference's has {expected.dtype}")


def has_tolerance(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0


def deviation(
    name: str, actual: Tensor, expected: Tensor, allowed: Tensor | None, is_gradient: bool = False
) -> Deviation:
    """`allowed` has each element's tolerance, or is None for integers, which must match."""
    if actual.numel() == 0:
        return Deviation(name, is_gradient, 0.0, 0.0)
    found, wanted = actual.detach().cpu().flatten(), expected.detach().cpu().flatten()
    if allowed is None:
        worst = int((found != wanted).byte().argmax())
        error, tolerance = float(abs(int(found[worst]) - int(wanted[worst]))), 0.0
    else:
        distances, limits = errors(found, wanted), allowed.flatten()
        worst = int((distances / limits).argmax())
        error, tolerance = float(distances[worst]), float(limits[worst])
    index = tuple(worst // math.prod(actual.shape[axis + 1 :]) % size for axis, size in enumerate(actual.shape))
    return Deviation(name, is_gradient, error, tolerance, index, float(found[worst]), float(wanted[worst]))


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike torch.equal, this holds NaN equal to itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.detach().view(integers), b.detach().view(integers))
