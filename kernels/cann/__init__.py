"""Backend `cann`: Huawei's own Ascend kernels, through torch_npu and omni. docs/backends.md lists their limits."""

import functools

from hmops.kernels.cann import dsa, grouped_matmul, mhc, moe
from hmops.kernels.cann.vendor import unavailable
from hmops.kernels.interface import Kernel

__all__ = ["kernels", "unavailable"]


@functools.cache
def kernels() -> dict[str, Kernel]:
    return grouped_matmul.KERNELS | mhc.KERNELS | dsa.KERNELS | moe.KERNELS
