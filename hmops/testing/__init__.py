"""Checks of gradients, transforms and backends."""

from hmops.testing._backends import Comparison, check_backends, compare_backends
from hmops.testing._deviation import Deviation

__all__ = ["Comparison", "Deviation", "check_backends", "compare_backends"]
