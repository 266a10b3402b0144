import importlib.util
import os
from contextlib import contextmanager
from unittest import mock

import torch

from tests.backends.target import Target


def _missing(device):
    """Only an absent package or device skips. Any other reason for declining should fail the suite."""
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if device == "cpu":
        return None if interpreting else "TRITON_INTERPRET is not 1"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device:
        return f"this machine has no {device} device"
    return "TRITON_INTERPRET is 1" if interpreting else None


@contextmanager
def quick_interpreter():
    """The interpreter patches triton.language afresh at each call of a device function, which is half of its time."""
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call, patched = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    with mock.patch.object(InterpretedFunction, "__call__", call):
        yield


INTERPRETER = Target(
    "triton-interpreter",
    "triton",
    dtypes=(torch.float32, torch.float16),
    setup=quick_interpreter,
    skip=_missing("cpu"),
    slow=True,
)
TARGETS = [INTERPRETER, *(Target(f"triton-{name}", "triton", name, skip=_missing(name)) for name in ("cuda", "npu"))]
