"""The errors that a correct kernel makes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

NARROW_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Precision:
    """Typical relative errors: of a kernel's wide arithmetic, and of rounding an intermediate result."""

    arithmetic: float
    rounding: float

    @staticmethod
    def of(tensors: Iterable[Tensor], rounds_inside: bool) -> "Precision":
        """No sum is taken to be longer than the longest axis, and its error to grow as the root of its length."""
        tensors = list(tensors)
        coarsest = max((torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point()), default=0.0)
        wide = min(coarsest, torch.finfo(torch.float32).eps)
        length = max((size for tensor in tensors for size in tensor.shape), default=1)
        return Precision(wide * (2 + math.sqrt(length) / 2), coarsest / 4 if rounds_inside else 0.0)

    @property
    def total(self) -> float:
        return self.arithmetic + self.rounding
