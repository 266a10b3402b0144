"""C++ kernels for the CPU. docs/cpu-kernels.md describes their design."""

import functools

import torch

from hmops.kernels.cpu import dsa, extension, gate, grouped_matmul, mhc, moe
from hmops.kernels.cpu.extension import current_isa, supported_isas
from hmops.kernels.interface import Kernel

__all__ = ["current_isa", "kernels", "supported_isas", "unavailable"]


def unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"runs on cpu tensors, not {device.type}"
    return extension.load()


@functools.cache
def kernels() -> dict[str, Kernel]:
    extension.load()
    return gate.KERNELS | grouped_matmul.KERNELS | mhc.KERNELS | dsa.KERNELS | moe.KERNELS
