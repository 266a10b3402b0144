"""Our own kernels, in Triton that compiles for Ascend and for CUDA. docs/triton-kernels.md has the design.

`device/` is what runs on the chip. The modules beside it choose tiles and launch.
"""

import functools
import importlib.util
import os

import torch

from hmops.kernels.interface import Kernel

__all__ = ["kernels", "unavailable"]

_PACKAGES = {"cpu": "triton", "cuda": "triton", "npu": "triton-ascend"}


def unavailable(device: torch.device) -> str | None:
    if device.type not in _PACKAGES:
        return f"runs on npu and cuda tensors, not {device.type}"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return "runs on cpu tensors only under TRITON_INTERPRET=1"
    if importlib.util.find_spec("triton") is None:
        return f"needs the package {_PACKAGES[device.type]}"
    try:
        from hmops.kernels.triton import launch
    except ImportError as error:
        return f"cannot import {_PACKAGES[device.type]}: {error}"
    return launch.cannot_run_on(device)


@functools.cache
def kernels() -> dict[str, Kernel]:
    from hmops.kernels.triton import dsa, gate, grouped_matmul, launch, mhc, moe

    families = gate, grouped_matmul, mhc, dsa, moe
    return {name: launch.guarded(kernel) for family in families for name, kernel in family.KERNELS.items()}
