"""Checks of gradients, transforms and backends. Only `check_op` and `hmops.testing.strategies` need Hypothesis."""

from hmops.testing._backends import check_backends, compare_backends
from hmops.testing._call import Call
from hmops.testing._comparison import Comparison
from hmops.testing._deviation import Deviation
from hmops.testing._grads import check_grads
from hmops.testing._suite import check_op
from hmops.testing._transforms import check_transforms

__all__ = [
    "Call",
    "Comparison",
    "Deviation",
    "check_backends",
    "check_grads",
    "check_op",
    "check_transforms",
    "compare_backends",
]
