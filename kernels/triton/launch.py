"""The one place where kernels are launched."""

import warnings
from typing import Any

import torch
from torch import Tensor

import triton
from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton import chips
from hmops.kernels.triton.device import tiles

# Triton decides as it decorates a function. Its own were decorated when it was imported.
INTERPRETED = hasattr(tiles.offset, "rewrite")
_CONSISTENT = hasattr(triton.language.zeros, "rewrite") == INTERPRETED
WRONG_WHEN_INTERPRETED = (torch.bfloat16,)


def cannot_run_on(device: torch.device) -> str | None:
    if not _CONSISTENT or (device.type == "cpu" and not INTERPRETED):
        return "needs TRITON_INTERPRET to be set before triton is imported"
    if device.type == "npu" and "ascend" not in triton.backends.backends:
        return "needs the package triton-ascend in place of triton"
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        return "needs an NVIDIA GPU of compute capability 8.0 or more"
    return None


def guarded(kernel: Kernel) -> Kernel:
    """The kernel, declining bfloat16 as well under the interpreter."""

    def declines(wanted: Any, **call: Any) -> str | None:
        dtypes = {spec.dtype for spec in call.values() if isinstance(spec, Spec)}
        if INTERPRETED and dtypes.intersection(WRONG_WHEN_INTERPRETED):
            return "has no bfloat16 under TRITON_INTERPRET=1, where its arithmetic is silently wrong"
        return kernel.declines and kernel.declines(wanted=wanted, **call)

    return kernel._replace(declines=declines)


def chip_for(operand: Tensor | Spec) -> chips.Chip:
    return chips.chip_of(operand.device)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | named
    device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
    submit(kernel, grid, device, {**arguments, **chips.chip_of(device).options})


def submit(kernel: Any, grid: tuple[int, ...], device: torch.device, arguments: dict[str, Any]) -> None:
    """The compile check replaces this function, to record launches."""
    if device.type == "cpu":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that are masked out afterwards
            kernel[grid](**arguments)
    else:
        with torch.get_device_module(device).device(device):  # triton launches on the current device
            kernel[grid](**arguments)
