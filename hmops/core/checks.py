"""Argument checks for shape rules. The core puts the op's name in front of each message."""

import math
import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hmops.core.torch_glue.torch_internals import assert_at_run_time
from hmops.kernels.interface import Spec

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64)
_NUMBERS = (int, float, numbers.Real, torch.SymInt, torch.SymFloat)


def holds(condition: Any) -> bool:
    """A condition on sizes. One that a trace cannot decide is asserted when the graph runs, as torch's ops do."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # a second's import, which a trace has paid for

    if not guard_or_true(condition):
        return False
    assert_at_run_time(condition)
    return True


class HasShape(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...


def check_shape(name: str, spec: HasShape, *axes: Any) -> None:
    """Each axis is a size, or a name that stands for any size. A leading `...` stands for any axes."""
    shape = tuple(spec.shape)
    trailing = axes[1:] if axes and axes[0] is ... else axes
    rank_fits = len(shape) >= len(trailing) if len(trailing) < len(axes) else len(shape) == len(axes)
    pairs = zip(shape[len(shape) - len(trailing) :], trailing, strict=True) if rank_fits else ()
    if not rank_fits or not all(isinstance(axis, str) or holds(size == axis) for size, axis in pairs):
        expected = ", ".join("..." if axis is ... else str(axis) for axis in axes)
        raise ValueError(f"{name} has shape {list(shape)}, expected [{expected}]")


def check_dtype(name: str, spec: Spec | Tensor, *dtypes: torch.dtype) -> None:
    if spec.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {spec.dtype}, expected {' or '.join(map(str, dict.fromkeys(dtypes)))}")


def check_floats(name: str, spec: Spec | None, *axes: Any) -> None:
    if spec is not None:
        check_shape(name, spec, *axes)
        check_dtype(name, spec, *FLOATS)


def check_range(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> None:
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a number")
    is_past_floats = not torch.compiler.is_compiling() and isinstance(value, int) and abs(value) > sys.float_info.max
    if is_past_floats or not (low <= value <= high and -math.inf < value < math.inf):
        bounds = (f" from {low}" if low > -math.inf else "") + (f" to {high}" if high < math.inf else "")
        raise ValueError(f"{name} is {value}, expected a finite number{bounds}")


def check_count(name: str, count: int, least: int) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} is a {type(count).__name__}, expected int")
    if count < least:
        raise ValueError(f"{name} is {count}, expected at least {least}")


def check_convertible(name: str, value: Any, kind: type) -> None:
    """torch makes an int or a float of whatever it can, and so would silently drop a fraction or a derivative."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return
    if isinstance(value, (list, tuple)):
        for item in value:
            check_convertible(name, item, kind)
    elif isinstance(value, Tensor) and ((value.requires_grad and torch.is_grad_enabled()) or is_dual(value)):
        raise TypeError(f"{name} is a tensor that needs a derivative, expected a constant: an option gets none")
    elif hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        number = complex(value.item() if hasattr(value, "item") else value)
        if number.imag or (kind is int and not number.real.is_integer()):
            raise TypeError(f"{name} is {value}, expected {'an integer' if kind is int else 'a real number'}")


def is_dual(value: object) -> bool:
    return isinstance(value, Tensor) and torch.autograd.forward_ad.unpack_dual(value, level=0).tangent is not None


def check_tensor(op: str, name: str, value: object) -> None:
    """For public functions that look at an argument before the primitive does."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, expected Tensor")


def is_dtensor(value: object) -> bool:
    """Without importing DTensor, which is slow."""
    return hasattr(value, "device_mesh")


class reported_as:
    """Puts a public function's name on the complaints of the other primitives that it binds."""

    def __init__(self, op: str) -> None:
        self.op = op

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind in (ValueError, TypeError):
            error.args = (re.sub(r"^\w+: ", f"{self.op}: ", str(error)),)
