"""Triton's interpreter, made quicker for the tests."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

from hmops.kernels.triton.interpreter import with_bfloat16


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
    """Quicker, and right in bfloat16 for any kernel."""
    with ExitStack() as stack:
        for patch in (with_bfloat16(), *_quicker()):
            stack.enter_context(patch)
        yield
