"""The one place where kernels are launched."""

import importlib.metadata
import warnings
from typing import Any

import torch
from torch import Tensor

import triton
from hmops.kernels.cann import vendor
from hmops.kernels.interface import Spec
from hmops.kernels.triton import chips, interpreter_with_bfloat16, loading
from hmops.kernels.triton.device import tiles
from hmops.kernels.triton.schedules import Schedule

# Triton decides as it decorates a function. Its own were decorated when it was imported.
INTERPRETED = hasattr(tiles.offset, "rewrite")
_CONSISTENT = hasattr(triton.language.zeros, "rewrite") == INTERPRETED


def cannot_run_on(device: torch.device) -> str | None:
    if not _CONSISTENT or (device.type == "cpu" and not INTERPRETED):
        return "needs TRITON_INTERPRET to be set before triton is imported"
    if device.type == "npu" and "ascend" not in triton.backends.backends:
        return "needs the package triton-ascend in place of triton"
    if device.type != "cpu" and INTERPRETED and triton.__version__.startswith("3.2."):
        return "runs only on cpu tensors in Triton 3.2's interpreter, which loses the strides of others"
    if device.type == "npu" and not INTERPRETED and _lacks_the_950() and vendor.chip() == "950":
        return "needs triton-ascend 3.2.1 or newer on the 950"
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        return "needs an NVIDIA GPU of compute capability 8.0 or more"
    return None


def _lacks_the_950() -> bool:
    """3.2.0 would compile for it as for an A2. Later releases too call themselves 3.2.0 in `triton.__version__`."""
    return any(found.version.startswith("3.2.0") for found in importlib.metadata.distributions(name="triton-ascend"))


def chip_for(operand: Tensor | Spec) -> chips.Chip:
    return chips.chip_of(operand.device)


def name_of(kernel: Any) -> str:
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def schedule_of(kernel: Any, operand: Tensor | Spec) -> Schedule:
    return chip_for(operand).schedules.get(name_of(kernel), Schedule())


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | named
    operand = next(value for value in arguments.values() if isinstance(value, Tensor))
    if not INTERPRETED:  # Triton 3.2's interpreter refuses options
        arguments = {**chip_for(operand).options, **schedule_of(kernel, operand).options(), **arguments}
    submit(kernel, grid, operand.device, arguments)


def submit(kernel: Any, grid: tuple[int, ...], device: torch.device, arguments: dict[str, Any]) -> None:
    """The compile check replaces this function, to record launches."""
    if INTERPRETED:
        with interpreter_with_bfloat16(), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that are masked out afterwards
            warnings.simplefilter("ignore", DeprecationWarning)  # and about Triton 3.2's conversions to int
            kernel[grid](**arguments)
    else:
        with torch.get_device_module(device).device(device):  # triton launches on the current device
            loading.load(kernel, grid, device, arguments)
            kernel[grid](**arguments)
