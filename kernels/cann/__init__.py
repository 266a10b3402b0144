"""Backend `cann`: Huawei's own Ascend kernels. docs/reference/backends.md lists their limits."""

import functools

from hmops.families import kernels_of
from hmops.kernels.cann.vendor import chip, unavailable
from hmops.kernels.interface import Kernel

__all__ = ["chip", "kernels", "unavailable"]


@functools.cache
def kernels() -> dict[str, list[Kernel]]:
    return kernels_of("cann")
