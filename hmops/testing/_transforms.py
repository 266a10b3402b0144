"""A function under each transform, against the same function without it."""

import copy
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.triton import interpreter_with_bfloat16
from hmops.testing._deviation import check_alike, deviation, has_tolerance
from hmops.testing._flat import (
    FlatCall,
    Mismatch,
    Tensors,
    failing_as,
    gradients,
    in_float64_on_its_device,
    normal_cotangents,
    random_like,
)
from hmops.testing._grads import direction_for, dot, norm
from hmops.testing._torch_internals import FakeTensorMode, dual_level_restored
from hmops.tolerance import Precision, magnitude, tolerances

TRANSFORMS = ("fake", "vmap", "adjoint", "compile")
_SAMPLES = 3


def check_transforms(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    transforms: Sequence[str] = TRANSFORMS,
    compiler: str = "aot_eager",
    modes: Sequence[str] = ("fwd", "rev"),
) -> None:
    """Assert that `fn(*args, **kwargs)` and its gradients survive each of `transforms`.

    Args:
        fn: Any function of tensors, or a `Call`.
        args: Its arguments. Tensors that require grad are differentiated, or if none does, all float tensors.
        kwargs: Its keyword arguments.
        transforms: Some of these. "fake": fake tensors give the real shapes, dtypes and strides. "vmap": mapping
            equals a loop, over each float tensor and over all. "adjoint": the VJP is the transpose of the JVP, in
            float64. "compile": `torch.compile` makes one graph, which equals eager code in values, gradients and
            tangents.
        compiler: The backend of `torch.compile`.
        modes: ("rev",) leaves forward mode out of "compile", for a function that has none.

    Raises:
        AssertionError: If a result differs, or the function raises under a transform.
    """
    if not transforms or not set(transforms) <= set(TRANSFORMS):
        raise ValueError(f"check_transforms: transforms is {transforms!r}, expected a tuple of some of {TRANSFORMS}")
    if set(modes) not in ({"rev"}, {"fwd", "rev"}):
        raise ValueError(f"check_transforms: modes is {modes!r}, expected ('fwd', 'rev') or ('rev',)")
    call = FlatCall(fn, args, kwargs)
    if not call.varied:
        raise ValueError(f"check_transforms: {call.name} has no float tensor among its arguments")
    checks = {
        "fake": _fake,
        "vmap": _vmap,
        "adjoint": _adjoint,
        "compile": lambda call: _compile(call, compiler, modes),
    }
    for transform in transforms:
        with torch.enable_grad(), interpreter_with_bfloat16(), failing_as(f"{call.name}: {transform}"):
            checks[transform](call)


def _results(call: FlatCall, tensors: Sequence[Tensor], cotangents: Callable[..., Any] = normal_cotangents) -> Tensors:
    """The outputs, then the gradients."""
    leaves = call.leaves(tensors)
    outputs = call(*leaves)
    return *outputs, *gradients(outputs, leaves, cotangents(outputs))


def _result_names(call: FlatCall, results: Tensors) -> list[str]:
    outputs = [f"output {i}" for i in range(len(results) - len(call.varied))]
    return outputs + [f"the gradient of {call.names[i]}" for i in call.varied]


def _assert_close(names: Sequence[str], actual: Tensors, expected: Tensors, inputs: Tensors) -> None:
    """A transform may reorder sums and move roundings, so this is looser than the check of a backend."""
    precision = Precision.of((*inputs, *expected), rounds_inside=True)
    for name, found, wanted in zip(names, actual, expected, strict=True):
        if found.dtype != wanted.dtype:
            raise Mismatch(f"{name} has dtype {found.dtype}, expected {wanted.dtype}")
        check_alike(name, found, wanted)
        allowed = None
        if has_tolerance(wanted):
            # Neither side is exact, and no noisy run tells how much cancels, so the whole tensor's size stands in.
            noise = precision.total * magnitude(wanted) + 4 * precision.arithmetic
            allowed = tolerances(wanted.detach().cpu().flatten(), wanted.dtype, precision, (), noise)
        if (worst := deviation(name, found, wanted, allowed)).ratio > 1:
            raise Mismatch(str(worst))


def _fake(call: FlatCall) -> None:
    def ones(outputs: Tensors) -> list[Tensor]:
        return [output.new_ones(output.shape) for output in outputs]

    def describe(tensor: Tensor) -> str:
        strides = [step if size > 1 and tensor.numel() else 0 for size, step in zip(tensor.shape, tensor.stride())]  # noqa: B905
        return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device} with strides {strides}"

    real = _results(call, call.tensors, ones)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = _results(call, [mode.from_tensor(tensor) for tensor in call.tensors], ones)
    for name, found, wanted in zip(_result_names(call, real), fake, real, strict=True):
        if describe(found) != describe(wanted):
            raise Mismatch(f"{name} is {describe(found)}, but really {describe(wanted)}")


def _vmap(call: FlatCall) -> None:
    generator = torch.Generator().manual_seed(0)
    floats = [i for i, tensor in enumerate(call.tensors) if tensor.is_floating_point()]
    # Shrinking each element a little keeps its sign, its zeros and, for most functions, the call valid.
    samples = {
        i: [call.tensors[i] * (1 - random_like(call.tensors[i], generator).sigmoid() / 2) for _ in range(_SAMPLES)]
        for i in floats
    }
    cotangents = tuple(tensor for tensor in normal_cotangents(call(*call.tensors)) if tensor is not None)

    def results(*tensors: Tensor) -> Tensors:
        if not cotangents:
            return *call(*tensors), *(torch.zeros_like(tensors[i]) for i in call.varied)
        pullback = torch.func.vjp(call.as_function_of_varied(tensors), *(tensors[i] for i in call.varied))[1]
        return *call(*tensors), *pullback(cotangents)

    patterns = [dict.fromkeys(floats, 0), {i: call.tensors[i].ndim for i in floats}]
    patterns += [{i: min(1, call.tensors[i].ndim)} for i in floats]
    for axes in patterns:
        inputs = list(enumerate(call.tensors))
        loop = [results(*(samples[i][b] if i in axes else tensor for i, tensor in inputs)) for b in range(_SAMPLES)]
        stacked = [torch.stack(samples[i], axes[i]) if i in axes else tensor for i, tensor in inputs]
        mapped = torch.vmap(results, tuple(axes.get(i) for i, _ in inputs))(*stacked)
        over = ", ".join(f"axis {axis} of {call.names[i]}" for i, axis in axes.items())
        names = [f"mapped over {over}, {name}" for name in _result_names(call, loop[0])]
        _assert_close(names, mapped, tuple(map(torch.stack, zip(*loop, strict=True))), call.tensors)


def _adjoint(call: FlatCall) -> None:
    generator = torch.Generator().manual_seed(0)
    tensors = [in_float64_on_its_device(tensor) for tensor in call.tensors]
    function, point = call.as_function_of_varied(tensors), tuple(tensors[i].contiguous() for i in call.varied)
    values = function(*point)
    if not values:
        return
    cotangents = tuple(random_like(value, generator) for value in values)
    grads = torch.func.vjp(function, *point)[1](cotangents)
    for position, (i, gradient) in enumerate(zip(call.varied, grads, strict=True)):
        direction = direction_for(tensors[i], generator)
        tangents = tuple(direction if j == position else torch.zeros_like(x) for j, x in enumerate(point))
        output_tangents = torch.func.jvp(function, point, tangents)[1]
        forward, reverse = dot(cotangents, output_tangents), dot([gradient], [direction])
        tolerance = 1e-9 * norm(output_tangents) + 1e-12 * (1 + norm([value.nan_to_num(0, 0, 0) for value in values]))
        if not abs(forward - reverse) <= tolerance:
            raise Mismatch(f"along {call.names[i]}, <u, JVP(v)> is {forward:.9g} but <VJP(u), v> is {reverse:.9g}")


def _compiled(fn: Callable[..., Any], compiler: str) -> Callable[..., Any]:
    def entry(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # Dynamo caches by code object. A fresh one meets no limit on recompiles, and leaves the caller's caches alone.
    fresh = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, backend=compiler, fullgraph=True, dynamic=False)


def _compile(call: FlatCall, compiler: str, modes: Sequence[str]) -> None:
    compiled = copy.copy(call)
    compiled.fn = _compiled(call.fn, compiler)
    expected = _results(call, call.tensors)
    _assert_close(_result_names(call, expected), _results(compiled, call.tensors), expected, call.tensors)

    generator = torch.Generator().manual_seed(0)
    function = call.as_function_of_varied(call.tensors)
    # Copies, because torch cannot compile a jvp of a view.
    point = tuple(call.tensors[i].clone(memory_format=torch.contiguous_format) for i in call.varied)
    if "fwd" in modes and function(*point):
        tangents = tuple(random_like(tensor, generator) for tensor in point)
        expected = torch.func.jvp(function, point, tangents)[1]
        with dual_level_restored():
            actual = _compiled(lambda *pair: torch.func.jvp(function, *pair)[1], compiler)(point, tangents)
        _assert_close([f"tangent {i}" for i in range(len(expected))], actual, expected, call.tensors)
