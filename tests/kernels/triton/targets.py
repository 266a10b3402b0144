import importlib.metadata
import importlib.util
import os
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from tests.backends.target import Target
from tests.conftest import EXHAUSTIVE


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


@contextmanager
def _interpreter_as_gpu():
    """With an H100's kernels and tiles, on one multiprocessor."""
    from hmops.kernels.triton import chips

    chip = replace(chips.gpu(1, 227 * chips.KIB), fused_dtypes=(torch.float32, torch.bfloat16, torch.float16))
    with _interpreter(), mock.patch.object(chips, "chip_of", return_value=chip):
        yield


def _lowered():
    from tests.kernels.triton.lowered.launches import lowered

    return lowered()


IS_LOWERING = os.environ.get("HMOPS_TEST_LOWERED") == "1"  # `make test-lowered` sets it
IS_TRITON_ASCEND = any(importlib.metadata.distributions(name="triton-ascend"))  # its interpreter runs as users have it
_HOW = {} if IS_TRITON_ASCEND else {"setup": _interpreter}
INTERPRETER = Target("triton-interpreter", "triton", skip=_missing("cpu"), slow=True, **_HOW)
_ON_A_GPU = r"backends/test_sparse.py::(?!test_groups)|test_bands|backends/.*dsa_(indexer|sparse|kl)"
# A GPU's kernels get their operands as the others do, so strides and the like are left to `make test-all`. So are
# the tests of padding in other dtypes than bfloat16.
_BRIEFLY = r"^(?!.*padding_and.*gpu-float)(?=.*(test_sparse.py|test_bands|test_agrees_with_float64)).*"
AS_GPU = Target(
    "triton-as-gpu",
    "triton",
    setup=_interpreter_as_gpu,
    skip="triton-ascend has no kernels for CUDA" if IS_TRITON_ASCEND else _missing("cpu"),
    only=_ON_A_GPU if EXHAUSTIVE else f"{_BRIEFLY}({_ON_A_GPU})",
    slow=True,
)
LOWERED = Target(
    "triton-lowered", "triton", dtypes=(torch.bfloat16, torch.float32, torch.float16), setup=_lowered, slow=True
)
CHIPS = [Target(f"triton-{name}", "triton", name, skip=_missing(name)) for name in ("cuda", "npu")]
TARGETS = [LOWERED] if IS_LOWERING else [INTERPRETER, AS_GPU, *CHIPS]
