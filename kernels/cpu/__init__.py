"""C++ kernels for the CPU. docs/cpu-kernels.md describes their design."""

import functools
import importlib
import importlib.util

import torch

from hmops.kernels.cpu import extension
from hmops.kernels.cpu.extension import current_isa, supported_isas
from hmops.kernels.interface import Kernel

__all__ = ["current_isa", "kernels", "supported_isas", "unavailable"]

_FAMILIES = ("gate", "grouped_matmul", "mhc", "dsa", "moe")


def unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"runs on cpu tensors, not {device.type}"
    return extension.load()


@functools.cache
def kernels() -> dict[str, Kernel]:
    extension.load()
    names = [f"{__name__}.{family}" for family in _FAMILIES]
    modules = [importlib.import_module(name) for name in names if importlib.util.find_spec(name)]
    return {name: kernel for module in modules for name, kernel in module.KERNELS.items()}
