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


INTERPRETER = Target("triton-interpreter", "triton", setup=_interpreter, skip=_missing("cpu"), slow=True)
TARGETS = [INTERPRETER, *(Target(f"triton-{name}", "triton", name, skip=_missing(name)) for name in ("cuda", "npu"))]
