from tests.backends.conftest import on
from tests.kernels.triton.targets import IS_LOWERING

__all__ = ["on"]

collect_ignore = [] if IS_LOWERING else ["lowered"]
