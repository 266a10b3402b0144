"""What is installed: torch_npu, the chip that it drives, CANN's kernels for that chip, and two packages of more ops."""

import functools
import importlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from hmops.kernels.graph_capture import refuse_trial_under_capture
from hmops.kernels.interface import Unusable

DEVICE_TYPE = "npu"
TORCH_NPU = "torch_npu"
OPS_TRANSFORMER = "cann_ops_transformer"
OMNI = "omni_training_custom_ops"
_NAMESPACES = {OPS_TRANSFORMER: OPS_TRANSFORMER, OMNI: "custom"}  # under torch.ops, once the package is imported

# A bare "Ascend910B" is the generation before A2, and "Ascend910_95" an early name of the 950.
_CHIPS = {"A2": r"Ascend910B\d", "A3": r"Ascend910_93", "950": r"Ascend950|Ascend910_95"}
_KERNEL_FOLDERS = {"A2": "ascend910b", "A3": "ascend910_93", "950": "ascend950"}

# How torch_npu and CANN say that an op is absent. Each is raised before anything is launched.
_ABSENT = re.compile(
    r"aclnn\w+ not in \S+\.so"
    r"|requires CANN >= [\d.]*\d"
    r"|socVersion \[\w+\] does not support opType \[\w+\]"
    r"|Op \w+ does not has any binary"
    r"|Op \w+ not support soc version \w+"
    # cann_ops_transformer builds its C++ on first use.
    r"|Ninja is required to load C\+\+ extensions"
    r"|Error building extension '\w+'"
)
_FROM_THE_QUEUE = "The Inner error is reported as above"  # an earlier op's error, after which nothing more can run

found_absent: dict[str, str] = {}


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
    return launch_failure(device) if chip() in _CHIPS else f"needs an Ascend A2, A3 or 950, not {chip()}"


@functools.cache
def launch_failure(device: torch.device) -> str | None:
    """Runs a kernel that every CANN has, and waits for it. torch_npu imports well without CANN's kernel package."""
    refuse_trial_under_capture("cann", device)
    try:
        with _disable_current_modes():  # `explain` may ask from among fake tensors
            importlib.import_module(TORCH_NPU).npu_swiglu(torch.zeros(1, 32, dtype=torch.float32, device=device)).cpu()
    except torch.OutOfMemoryError:
        raise  # that may pass, so it must not be remembered
    except (RuntimeError, AttributeError) as error:
        return f"cannot launch a kernel ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    return None


def chip() -> str:
    """The generation, or the device's own name if we know none. CANN drives one kind of chip in a process."""
    name = importlib.import_module(TORCH_NPU).npu.get_device_name()
    return next((generation for generation, pattern in _CHIPS.items() if re.match(pattern, name)), name)


@functools.cache
def listed_kernels() -> frozenset[str] | None:
    """What CANN's ops_transformer package and any custom ones hold for this chip, in lower case. None if unknown."""
    root = Path(os.environ.get("ASCEND_OPP_PATH", ""))
    folder, index = f"op_impl/ai_core/tbe/kernel/config/{_KERNEL_FOLDERS[chip()]}", "binary_info_config.json"
    custom = [*root.glob("vendors/*"), *(Path(p) for p in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":") if p)]
    paths = [root / "built-in" / folder / "ops_transformer" / index]
    paths += [path for package in custom for path in (package / folder).rglob(index)]
    try:
        return frozenset(name.lower() for path in paths for name in json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None


class VendorOp:
    """A vendor's op, looked up when it is used.

    `listed` is for an op that CANN has for some chips only, and has it sought in CANN's list of kernels, under its own
    name or the one given. Trying it is not enough: under TASK_QUEUE_ENABLE=2 a missing kernel fails in torch_npu's
    queue, which ends the process.
    """

    def __init__(self, name: str, package: str = TORCH_NPU, listed: bool | str = False) -> None:
        self.name, self.package, self.listed = name, package, listed
        self._kernel = (listed if isinstance(listed, str) else name.removeprefix("npu_").replace("_", "")).lower()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.name in found_absent:  # for a call that was planned before that was known
            raise Unusable(found_absent[self.name])
        try:
            return self._find()(*args, **kwargs)  # type: ignore[misc]
        except RuntimeError as error:
            complaint = _ABSENT.search(f"{error} {error.__cause__}")
            if not complaint or _FROM_THE_QUEUE in str(error):
                raise
            found_absent[self.name] = f"needs {self.name}, which the installed CANN lacks ({complaint[0]})"
            raise Unusable(found_absent[self.name]) from error

    def missing(self) -> str | None:
        if isinstance(reason := load(self.package), str):
            return reason
        if not self._find():
            return f"needs {self.name}, which the installed {self.package} lacks"
        kernels = listed_kernels() if self.listed else None
        if kernels is not None and self._kernel not in kernels:
            return f"needs {self.name}, which the installed CANN lacks for the {chip()}"
        return found_absent.get(self.name)

    def _find(self) -> Callable[..., Any] | None:
        package = load(self.package)
        namespace = getattr(torch.ops, _NAMESPACES[self.package]) if self.package in _NAMESPACES else package
        return getattr(namespace, self.name, None)


def first_missing(*ops: VendorOp) -> str | None:
    return next(filter(None, map(VendorOp.missing, ops)), None)
