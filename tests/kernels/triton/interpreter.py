"""Triton's interpreter, mended for the tests: right in bfloat16, and quicker.

NumPy has no bfloat16, so the interpreter keeps it as uint16 and then computes with those integers. Here each operation
is done in float32 and rounded to nearest even, as the chips do it.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceScanOpInterface, TensorHandle

from hmops.core.dispatch.execution import forget_plans
from hmops.kernels.triton import launch


def _is_bfloat16(value):
    """A comparison's result carries its operands' dtype, so the data's type counts too."""
    return isinstance(value, TensorHandle) and value.data.dtype == np.uint16 and value.dtype.scalar == tl.bfloat16


def _widened(value):
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(value):
    floats = value.data.astype(np.float32)
    bits = floats.view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return TensorHandle(np.where(np.isnan(floats), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def _arithmetic(original, builder, *args):
    if not any(map(_is_bfloat16, args)):
        return original(builder, *args)
    result = original(builder, *map(_widened, args))
    *_, last = (arg for arg in args if isinstance(arg, TensorHandle))  # it has the result's dtype
    return _rounded(result) if _is_bfloat16(last) and result.data.dtype == np.float32 else result


def _cast(original, builder, value, dtype):
    value = _widened(value)
    return _rounded(value) if dtype.scalar == tl.bfloat16 else original(builder, value, dtype)


def _reduction(original, operation, inputs):
    if not isinstance(inputs, tuple) or all(value.dtype != tl.bfloat16 for value in inputs):
        return original(operation, inputs)
    results = original(operation, tuple(x.to(tl.float32) if x.dtype == tl.bfloat16 else x for x in inputs))
    return tuple(y.to(x.dtype) if x.dtype == tl.bfloat16 else y for x, y in zip(inputs, results, strict=True))


def _atomic(original, builder, operation, pointers, values, *rest):
    if _is_bfloat16(values):
        raise NotImplementedError("the interpreter has no bfloat16 atomics")
    return original(builder, operation, pointers, values, *rest)


def _call_patching_once():
    """The interpreter patches triton.language afresh at each call of a device function, which is half of its time."""
    patched = set()

    def call(original, function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return original(function, *args, **kwargs)

    return call


def _remembered(key):
    """Most of the rest goes into building the same few types, shapes and tables again."""
    results = {}

    def call(original, *args):
        if (name := key(*args)) not in results:
            results[name] = original(*args)
        return results[name]

    return call


def _initialised_once(key):
    fields = {}

    def initialise(original, instance, *args):
        if (name := key(*args)) not in fields:
            original(instance, *args)
            fields[name] = vars(instance).copy()
        vars(instance).update(fields[name])

    return initialise


def _tensor(initialise, original, tensor, handle, type):
    initialise(original, tensor, None, type)
    tensor.handle = handle


def _quicker():
    # The checks for overflow are worked out, and then dropped unless the interpreter is debugging.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    return [
        mock.patch.object(interpreter.interpreter_builder, "options", options),
        _wrapped(InterpretedFunction, "__call__", _call_patching_once()),
        _wrapped(interpreter, "_get_np_dtype", _remembered(str)),
        _wrapped(tl.block_type, "__init__", _initialised_once(lambda element, shape: (str(element), *map(int, shape)))),
        _wrapped(tl.tensor, "__init__", partial(_tensor, _initialised_once(lambda _, type: str(type)))),
    ]


def _wrapped(owner, name, wrapper):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@contextmanager
def mended_interpreter():
    """While this is active, the backend accepts bfloat16 under TRITON_INTERPRET=1."""
    arithmetic = "binary_op", "unary_op", "ternary_op", "create_fma", "create_dot", "create_rsqrt"
    patches = [
        *(_wrapped(InterpreterBuilder, name, _arithmetic) for name in arithmetic),
        _wrapped(InterpreterBuilder, "cast_impl", _cast),
        _wrapped(InterpreterBuilder, "create_atomic_rmw", _atomic),
        _wrapped(ReduceScanOpInterface, "apply", _reduction),
        *_quicker(),
        mock.patch.object(launch, "WRONG_WHEN_INTERPRETED", ()),
    ]
    with ExitStack() as stack:
        stack.callback(forget_plans)
        for patch in patches:
            stack.enter_context(patch)
        forget_plans()
        yield
