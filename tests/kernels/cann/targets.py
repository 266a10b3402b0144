from functools import partial

import torch

from tests.backends.target import Target
from tests.kernels.cann.doubles import installed

_HAS_NPU = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None) == "npu"

# A2 and A3 have the same limits, so one of them goes without omni.
TARGETS = [
    Target("cann_A2_omni", "cann", setup=partial(installed, "A2", omni=True), limited=True),
    Target("cann_A3", "cann", setup=partial(installed, "A3"), limited=True),
    Target("cann_950", "cann", setup=partial(installed, "950"), limited=True),
    Target("cann_npu", "cann", "npu", skip=None if _HAS_NPU else "needs an Ascend NPU", limited=True),
]
