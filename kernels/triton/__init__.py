"""Our own kernels, in Triton that compiles for Ascend and for CUDA. docs/internals/triton-kernels.md has the design.

`device/` is what runs on the chip. The modules beside it choose tiles and launch.
"""

import functools
import importlib.util
import os
from contextlib import AbstractContextManager, nullcontext

import torch

from hmops.families import kernels_of
from hmops.kernels.interface import Kernel

__all__ = ["interpreter_with_bfloat16", "kernels", "unavailable"]

_PACKAGES = {"cpu": "triton", "cuda": "triton", "npu": "triton-ascend"}


def unavailable(device: torch.device) -> str | None:
    if device.type not in _PACKAGES:
        return f"runs on npu and cuda tensors, not {device.type}"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return "runs on cpu tensors only under TRITON_INTERPRET=1"
    if importlib.util.find_spec("triton") is None:
        return f"needs the package {_PACKAGES[device.type]}"
    if failure := _import_failure():
        return f"cannot import {_PACKAGES[device.type]} ({failure})"
    from hmops.kernels.triton import launch, probe

    return launch.cannot_run_on(device) or probe.launch_failure(device)


def interpreter_with_bfloat16() -> AbstractContextManager[None]:
    """A block in which anyone's interpreted kernel is right in bfloat16. Without the interpreter it imports nothing."""
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None or _import_failure():
        return nullcontext()
    from hmops.kernels.triton.interpreter import with_bfloat16

    return with_bfloat16()


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("hmops.kernels.triton.probe")
    except Exception as error:  # the files of two Tritons in one folder fail in many ways
        return f"{type(error).__name__}: {error}"
    return None


@functools.cache
def kernels() -> dict[str, list[Kernel]]:
    return kernels_of("triton")
