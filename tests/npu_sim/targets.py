"""The shared suites' targets on the simulated NPU. Triton's kernels and the transforms are the same on every chip."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tests.backends.target import Target
from tests.kernels.cann.declines import confirmed_declines
from tests.kernels.cann.targets import on_each_chip
from tests.npu_sim.stack import simulated

_BACKEND_SUITE = "^tests/backends/(?!test_offsets)"  # offsets past 2^31 would take gigabytes here
_FEW_SLOTS = r"^(?!.*-\d+-of-)"  # `make test-all` interprets the calls that have the vendor's 512 or more
_NEED_A_FORCED_BACKEND = "stay_on_the_kernels|test_compile"


@contextmanager
def _cann(chip, omni):
    with simulated(chip, omni), confirmed_declines():
        yield


_target = partial(Target, device="npu", setup=partial(simulated, "A2"), slow=True)
TARGETS = [
    *(replace(t, only=f"{_BACKEND_SUITE}.*({t.only})") for t in on_each_chip("sim_cann", _cann, device="npu")),
    _target(
        "sim_triton", "triton", only=f"{_FEW_SLOTS}({_BACKEND_SUITE}|^tests/transforms.*({_NEED_A_FORCED_BACKEND}))"
    ),
    _target("sim_mixed", "auto", only=f"^tests/transforms(?!.*({_NEED_A_FORCED_BACKEND}))"),
]
