from contextlib import contextmanager
from functools import partial

import torch

from tests.backends.target import Target
from tests.kernels.cann import declines
from tests.kernels.cann.doubles import installed

_HAS_NPU = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None) == "npu"


@contextmanager
def _doubles(chip, omni):
    with installed(chip, omni), declines.confirmed_declines():
        yield


def on_each_chip(prefix, setup, **options):
    """A2 and A3 are alike, so one of them goes without omni. The 950 has other mHC and sparse kernels."""
    target = partial(Target, backend="cann", may_decline=declines.is_expected, **options)
    return [
        target(f"{prefix}_A2_omni", setup=partial(setup, "A2", True)),
        target(f"{prefix}_A3", setup=partial(setup, "A3", False), only="mhc|sinkhorn"),
        target(f"{prefix}_950", setup=partial(setup, "950", False), only="mhc|sinkhorn|-of-v|64x128"),
    ]


TARGETS = [
    *on_each_chip("cann", _doubles),
    # What a real installation lacks cannot be foreseen, nor is it safe to try what is beyond its limits.
    Target("cann_npu", "cann", "npu", skip=None if _HAS_NPU else "needs an Ascend NPU", may_decline=lambda *_: True),
]
