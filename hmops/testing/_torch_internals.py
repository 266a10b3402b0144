"""The private torch names that only the checks use."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

__all__ = ["FakeTensorMode", "dual_level_restored"]


@contextmanager
def dual_level_restored() -> Iterator[None]:
    """A jvp whose compilation fails leaves its level open, and every later jvp in the process would then raise."""
    level = forward_ad._current_level
    try:
        yield
    finally:
        if forward_ad._current_level > level:
            forward_ad.exit_dual_level()
