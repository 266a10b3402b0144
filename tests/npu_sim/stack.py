"""An Ascend host around the simulated device: torch_npu as the doubles, and triton-ascend as Triton's interpreter."""

import os
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported

import triton
from triton.runtime.interpreter import InterpretedFunction

from tests.kernels.cann.doubles import installed
from tests.kernels.triton.interpreter import mended_interpreter
from tests.npu_sim import audit, device

# The vendor's dense indexer takes its lengths as Python lists, and a trial launch is waited for once in a process.
_TRIALS = "kernels/cann/vendor.py", "kernels/cann/mhc/sinkhorn_bypass.py", "kernels/triton/probe.py"
MAY_SYNC = ("kernels/cann/dsa/dense_loss.py", *_TRIALS)
HOSTS = {"A2": True, "A3": False, "950": False}  # whether each has omni

_UTILS = SimpleNamespace(get_device_properties=lambda index: {"num_aicore": 2})
triton.runtime.driver.set_active(SimpleNamespace(utils=_UTILS))


@contextmanager
def simulated(chip, omni=None, may_sync=()):
    """Audits the block, and yields the names of the vendor's ops that it calls."""
    omni = HOSTS[chip] if omni is None else omni
    launch = device.as_kernel("a Triton kernel", InterpretedFunction.run)
    with ExitStack() as stack:
        calls = stack.enter_context(installed(chip, omni, "npu", device.as_kernel, probed=True))
        npu = vars(sys.modules["torch_npu"].npu)
        npu.update(vars(device.module), utils=SimpleNamespace(get_cann_version=lambda: "(simulated)"))
        stack.enter_context(mock.patch.dict(triton.backends.backends, ascend=None))
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", launch))
        stack.enter_context(mended_interpreter())
        stack.enter_context(audit.enforced(*MAY_SYNC, *may_sync))
        yield calls
