import importlib.metadata
import importlib.util
import os

import torch

from tests.backends.target import Target


def _missing(device):
    """Only an absent package or device skips. Any other reason for declining should fail the suite."""
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if device == "cpu":
        return None if interpreting else "TRITON_INTERPRET is not 1"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device:
        return f"this machine has no {device} device"
    return "TRITON_INTERPRET is 1" if interpreting else None


def _interpreter():
    from tests.kernels.triton.interpreter import mended_interpreter  # it imports triton, which may be absent

    return mended_interpreter()


def _lowered():
    from tests.kernels.triton.lowered.launches import lowered

    return lowered()


IS_LOWERING = os.environ.get("HMOPS_TEST_LOWERED") == "1"  # `make test-lowered` sets it
IS_TRITON_ASCEND = any(importlib.metadata.distributions(name="triton-ascend"))  # its interpreter runs as users have it
_HOW = {} if IS_TRITON_ASCEND else {"setup": _interpreter}
INTERPRETER = Target("triton-interpreter", "triton", skip=_missing("cpu"), slow=True, **_HOW)
LOWERED = Target(
    "triton-lowered", "triton", dtypes=(torch.bfloat16, torch.float32, torch.float16), setup=_lowered, slow=True
)
CHIPS = [Target(f"triton-{name}", "triton", name, skip=_missing(name)) for name in ("cuda", "npu")]
TARGETS = [LOWERED] if IS_LOWERING else [INTERPRETER, *CHIPS]
