"""Token permutation and SwiGLU: src/moe.cpp and src/swiglu.cpp."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel


def swiglu(x: Tensor, limit: float | None, out: Any) -> None:
    native.swiglu(x, limit, *out)


def swiglu_backward(d_y: Tensor, x: Tensor, limit: float | None, out: Any) -> None:
    native.swiglu_backward(d_y, x, limit, *out)


KERNELS = {run.__name__: Kernel(run) for run in (swiglu, swiglu_backward)}
