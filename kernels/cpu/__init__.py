"""C++ kernels for the CPU. docs/internals/cpu-kernels.md describes their design."""

import functools

import torch

from hmops.families import kernels_of
from hmops.kernels.cpu import extension
from hmops.kernels.cpu.extension import current_isa, supported_isas
from hmops.kernels.interface import Kernel

__all__ = ["current_isa", "kernels", "supported_isas", "unavailable"]


def unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"runs on cpu tensors, not {device.type}"
    return extension.load()


@functools.cache
def kernels() -> dict[str, list[Kernel]]:
    extension.load()
    return kernels_of("cpu")
