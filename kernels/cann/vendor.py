"""What is installed: torch_npu, the chip that it drives, and omni's extra ops."""

import functools
import importlib
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

DEVICE_TYPE = "npu"
TORCH_NPU = "torch_npu"
OMNI = "omni_training_custom_ops"

# A bare "Ascend910B" is the generation before A2, and "Ascend910_95" an early name of the 950.
_CHIPS = {"A2": r"Ascend910B\d", "A3": r"Ascend910_93", "950": r"Ascend950|Ascend910_95"}


@functools.cache
def load(package: str) -> ModuleType | str:
    """The module, or why there is none."""
    try:
        return importlib.import_module(package)
    except Exception as error:  # a binary built for another torch or CANN fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"needs {package}, which is not installed"
        return f"needs {package}, which fails to import ({type(error).__name__}: {error})"


def unavailable(device: torch.device) -> str | None:
    if device.type != DEVICE_TYPE:
        return f"runs on {DEVICE_TYPE} tensors, not {device.type}"
    if isinstance(reason := load(TORCH_NPU), str):
        return reason
    return None if chip() in _CHIPS else f"needs an Ascend A2, A3 or 950, not {chip()}"


def chip() -> str:
    """The generation, or the device's own name if we know none. CANN drives one kind of chip in a process."""
    name = importlib.import_module(TORCH_NPU).npu.get_device_name()
    return next((generation for generation, pattern in _CHIPS.items() if re.match(pattern, name)), name)


class VendorOp:
    """A vendor's op, looked up when it is used. omni registers its own under `torch.ops.custom`."""

    def __init__(self, name: str, package: str = TORCH_NPU) -> None:
        self.name, self.package = name, package

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._find()(*args, **kwargs)  # type: ignore[misc]

    def missing(self) -> str | None:
        if isinstance(reason := load(self.package), str):
            return reason
        return None if self._find() else f"needs {self.name}, which the installed {self.package} lacks"

    def _find(self) -> Callable[..., Any] | None:
        return getattr(torch.ops.custom if self.package == OMNI else load(self.package), self.name, None)
