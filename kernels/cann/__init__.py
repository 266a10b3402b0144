"""Backend `cann`: Huawei's own Ascend kernels, through torch_npu and omni. docs/reference/backends.md lists their limits."""

import functools

from hmops.families import kernels_of
from hmops.kernels.cann.vendor import unavailable
from hmops.kernels.interface import Kernel

__all__ = ["kernels", "unavailable"]


@functools.cache
def kernels() -> dict[str, Kernel]:
    return kernels_of("cann")
