"""Compiling and loading a kernel ahead of its launch, so that a failure there is told from a fault of the device."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Unusable

_failures: dict[tuple[Any, ...], str | None] = {}  # None once it has loaded. Triton itself remembers no failure.


def load(kernel: Any, grid: tuple[int, ...], device: torch.device, arguments: dict[str, Any]) -> None:
    """Raises Unusable, before anything is written, if this launch can have no binary on the current device."""
    key = kernel.fn, device, *(_specialisation(parameter, arguments[parameter.name]) for parameter in kernel.params)
    if key not in _failures:
        try:
            compiled = kernel.warmup(grid=grid, **arguments)
            compiled[grid]  # builds the launcher and loads the binary
            if not compiled.function:  # triton-ascend only prints that failure
                raise RuntimeError("the runtime refused the binary")
            _failures[key] = None
        except Exception as error:  # compilers, their tools and the driver each have types of their own
            if is_out_of_memory(error):
                raise
            torch.get_device_module(device).synchronize(device)  # after a fault nothing loads, and this raises it
            _failures[key] = f"failed to compile or load {kernel.__name__} ({summary(error)})"
            raise Unusable(_failures[key]) from error
    if failure := _failures[key]:
        raise Unusable(failure)


def _specialisation(parameter: Any, value: Any) -> Any:
    """What Triton compiles a separate binary for."""
    if parameter.is_constexpr or value is None:
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, int):
        return value >= 2**31, parameter.do_not_specialize or (value == 1, value % 16 == 0)
    return type(value)


def is_out_of_memory(error: Exception) -> bool:
    """That may pass, so it is never remembered. Triton's CUDA driver reports it as a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in str(error)


def summary(error: Exception) -> str:
    """One line. A compiler's log may have pages, with the cause at either end."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 600 else f'{text[:300]} … {text[-300:]}'}"
