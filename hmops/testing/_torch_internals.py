"""The private torch names that only the checks use."""

from torch._subclasses.fake_tensor import FakeTensorMode

__all__ = ["FakeTensorMode"]
