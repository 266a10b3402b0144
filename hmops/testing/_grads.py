"""Derivatives of any order against float64 finite differences."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.core.dispatch import observers
from hmops.testing._flat import (
    FlatCall,
    Mismatch,
    Tensors,
    failing_as,
    gradients,
    in_float64_on_its_device,
    random_like,
)
from hmops.tolerance import magnitude

# Relative to each argument's size. The first suits most functions, the second sharp ones, the third flat ones.
_STEPS = (1e-5, 1e-7, 1e-3)
_ROUNDING = 64 * torch.finfo(torch.float64).eps


def check_grads(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    *,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float = 1e-6,
    atol: float = 1e-10,
    seed: int = 0,
) -> None:
    """Assert that the derivatives of `fn(*args, **kwargs)`, up to `order`, agree with finite differences.

    Args:
        fn: Any function of tensors, or a `Call`.
        args: Its arguments. Float tensors are cast to float64. Those that require grad are varied, or all if none
            does, along random directions of their own size.
        order: The highest order of derivative.
        modes: "fwd", "rev" or both. Each is checked, and then differentiated again in each of them.
        kwargs: The function's keyword arguments.
        rtol: The tolerance, relative to the derivative's norm.
        atol: The absolute tolerance.
        seed: Of the random directions.

    Raises:
        AssertionError: With the order, the mode and the argument of the first derivative that is wrong.
    """
    if order < 1:
        raise ValueError(f"check_grads: order is {order}, expected at least 1")
    if not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(f"check_grads: modes is {modes!r}, expected a tuple of 'fwd', 'rev' or both")
    call = FlatCall(fn, args, kwargs)
    if not call.varied:
        raise ValueError(f"check_grads: {call.name} has no float tensor among its arguments")
    tensors = [in_float64_on_its_device(tensor) for tensor in call.tensors]
    point = tuple(tensors[i].contiguous() for i in call.varied)
    apply = _without_detached(call.as_function_of_varied(tensors), point)
    function = _Function(apply, point, tuple(call.names[i] for i in call.varied))
    with torch.enable_grad():
        _Checker(call.name, modes, rtol, atol, torch.Generator().manual_seed(seed)).check(function, order)


def _without_detached(apply: Callable[..., Tensors], point: Tensors) -> Callable[..., Tensors]:
    """Leaves out the outputs that an op declares `detached`. Any other that lacks a derivative is a fault."""
    calls: list[observers.KernelCall] = []
    try:
        with observers.observe(calls.append):
            outputs = apply(*point)
    except Exception:
        return apply  # the check itself reports it
    detached = {
        output.untyped_storage().data_ptr()
        for call in calls
        for name, output in zip(call.primitive.outputs, call.outputs, strict=True)
        if output is not None and call.primitive.backward and f"d_{name}" not in call.primitive.backward.vectors
    } - {0}
    kept = [not detached or output.untyped_storage().data_ptr() not in detached for output in outputs]
    return lambda *tensors: tuple(itertools.compress(apply(*tensors), kept))


@dataclass(frozen=True)
class _Function:
    """The function under test, or one of its derivatives, at a point. `modes` made it, the latest first."""

    apply: Callable[..., Tensors]
    point: Tensors
    names: tuple[str, ...]
    modes: tuple[str, ...] = ()


class _Error(NamedTuple):
    ratio: float
    size: float
    tolerance: float


def _error(found: float, tolerance: float) -> _Error:
    ratio = found / tolerance if tolerance else math.inf if found else 0.0
    return _Error(math.inf if math.isnan(ratio) else ratio, found, tolerance)


def direction_for(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return random_like(tensor, generator) * (magnitude(tensor) or 1.0)


def dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    return sum(float((a * b).sum()) for a, b in zip(left, right, strict=True))


def norm(tensors: Sequence[Tensor]) -> float:
    return math.sqrt(dot(tensors, tensors))


class _FiniteDifferences:
    """Compares one function's derivatives with its differences along the direction in some of its arguments."""

    def __init__(self, function: _Function, values: Tensors, checker: "_Checker") -> None:
        self.function, self.rtol, self.atol = function, checker.rtol, checker.atol
        self.masks = [~value.isfinite() for value in values]  # a constant such as -inf has no slope
        self.values = self._masked(values)
        self.direction = tuple(direction_for(tensor, checker.generator) for tensor in function.point)
        self.cotangents = self._masked([random_like(value, checker.generator) for value in values])
        self.slopes = functools.cache(self._slopes)

    def _masked(self, tensors: Sequence[Tensor]) -> Tensors:
        return tuple(tensor.detach().masked_fill(mask, 0) for tensor, mask in zip(tensors, self.masks, strict=True))

    def _along(self, arguments: tuple[int, ...]) -> Tensors:
        return tuple(v if i in arguments else torch.zeros_like(v) for i, v in enumerate(self.direction))

    def _slopes(self, arguments: tuple[int, ...], step: float) -> Tensors:
        pairs = list(zip(self.function.point, self._along(arguments), strict=True))
        ahead, behind = (self.function.apply(*(x.add(v, alpha=h) for x, v in pairs)) for h in (step, -step))
        return self._masked([(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)])

    @functools.cached_property
    def _gradients(self) -> Tensors:
        leaves = [tensor.detach().requires_grad_() for tensor in self.function.point]
        return gradients(self.function.apply(*leaves), leaves, self.cotangents)

    def _best(self, error_at: Callable[[float], _Error]) -> _Error:
        """A wrong derivative is wrong at every step, and a wrong difference is not."""
        errors = []
        for step in _STEPS:
            errors.append(error_at(step))
            if errors[-1].ratio <= 1:
                break
        return min(errors)

    def _tolerance(self, slope: float, value: float, step: float) -> float:
        return self.rtol * slope + _ROUNDING * value / step + self.atol

    def fwd(self, arguments: tuple[int, ...]) -> _Error:
        tangents = self._masked(torch.func.jvp(self.function.apply, self.function.point, self._along(arguments))[1])

        def error_at(step: float) -> _Error:
            return max(
                _error(norm([tangent - slope]), self._tolerance(norm([slope]), norm([value]), step))
                for tangent, slope, value in zip(tangents, self.slopes(arguments, step), self.values, strict=True)
            )

        return self._best(error_at)

    def rev(self, arguments: tuple[int, ...]) -> _Error:
        found = dot([self._gradients[i] for i in arguments], [self.direction[i] for i in arguments])

        def error_at(step: float) -> _Error:
            slopes = self.slopes(arguments, step)
            tolerance = self._tolerance(norm(slopes), norm(self.values), step)
            return _error(abs(found - dot(self.cotangents, slopes)), tolerance)

        return self._best(error_at)


@dataclass(frozen=True)
class _Checker:
    name: str
    modes: Sequence[str]
    rtol: float
    atol: float
    generator: torch.Generator

    def check(self, function: _Function, order: int) -> None:
        with failing_as(f"{self.name}: " + (f"mode {' of '.join(function.modes)}" if function.modes else "the call")):
            values = function.apply(*function.point)
            if not values:
                raise Mismatch("there is no float output")
            if any(value.isnan().any() for value in values):
                raise Mismatch("an output is NaN")
        differences = _FiniteDifferences(function, values, self)
        for mode in self.modes:
            modes = mode, *function.modes
            with failing_as(f"{self.name}: order {len(modes)}, mode {' of '.join(modes)}"):
                self._compare(getattr(differences, mode), function)
        for mode in self.modes if order > 1 else ():
            derivative = _pushforward(differences) if mode == "fwd" else _pullback(differences, "fwd" in self.modes)
            self.check(replace(derivative, modes=(mode, *function.modes)), order - 1)

    def _compare(self, measure: Callable[[tuple[int, ...]], _Error], function: _Function) -> None:
        """First derivatives go argument by argument. Higher ones cost more, and do so only to name the culprit."""
        everything = tuple(range(len(function.point)))
        singly = [(i,) for i in everything]
        if function.modes and measure(everything).ratio <= 1:
            return
        for arguments in [*singly, everything] if function.modes else singly:
            error = measure(arguments)
            if error.ratio > 1:
                raise Mismatch(
                    f"the derivative with respect to {', '.join(function.names[i] for i in arguments)} differs from "
                    f"finite differences by {error.size:.3g}, against a tolerance of {error.tolerance:.3g}"
                )


def _pushforward(differences: _FiniteDifferences) -> _Function:
    function, count = differences.function, len(differences.function.point)

    def apply(*tensors: Tensor) -> Tensors:
        return torch.func.jvp(function.apply, tensors[:count], tensors[count:])[1]

    names = (f"the tangent of {name}" for name in function.names)
    return _Function(apply, (*function.point, *differences.direction), (*function.names, *names))


def _pullback(differences: _FiniteDifferences, nests_in_jvp: bool) -> _Function:
    function, count = differences.function, len(differences.function.point)

    def apply(*tensors: Tensor) -> Tensors:
        if nests_in_jvp:
            return torch.func.vjp(function.apply, *tensors[:count])[1](tensors[count:])
        # Plain autograd also serves a custom_op, or an autograd.Function with no setup_context.
        leaves = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in tensors[:count]]
        return gradients(function.apply(*leaves), leaves, tensors[count:], create_graph=True)

    names = (f"cotangent {i}" for i in range(len(differences.cotangents)))
    return _Function(apply, (*function.point, *differences.cotangents), (*function.names, *names))
