"""`hmops info`: versions and their problems, devices and backends."""

import argparse
import importlib
import os
import platform
from collections.abc import Iterator

import torch

import hmops
from hmops.core.dispatch import backends
from hmops.kernels import cpu
from hmops.kernels.cann import installation, vendor

DEVICE_TYPES = ("npu", "cuda", "cpu")

_PACKAGES = ("torch_npu", vendor.OMNI, "triton", "triton-ascend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    print(*software(), sep="\n")
    for device_type in DEVICE_TYPES:
        reason = absence(device_type)
        print("", *([f"{device_type}: {reason}"] if reason else hardware(torch.device(device_type))), sep="\n")
    return 0


def software() -> Iterator[str]:
    yield f"hmops {hmops.__version__}, torch {torch.__version__}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        yield f"{package} {installation.version_of(package) or 'is not installed'}"
    yield from (
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name in ("HMOPS_BACKEND", "HMOPS_CHECK_VALUES", "HMOPS_CPU_ISA", "TRITON_INTERPRET")
    )
    yield from (f"problem: {problem}" for problem in installation.problems(installation.installed()))


def absence(device_type: str) -> str | None:
    """Why this machine has no such device, or None if it has one."""
    if device_type == "cuda" and not torch.cuda.is_available():
        return "torch finds no GPU" if torch.backends.cuda.is_built() else "needs a build of torch with CUDA"
    if device_type == "npu":
        torch_npu = vendor.load(vendor.TORCH_NPU)
        if isinstance(torch_npu, str):
            return torch_npu
        if not torch_npu.npu.is_available():
            return "torch_npu finds no NPU"
    return None


def hardware(device: torch.device) -> Iterator[str]:
    yield f"{device.type}: {_description(device)}"
    for name, reason in backend_states(device).items():
        yield f"  backend {name} {reason or 'is available'}"


def backend_states(device: torch.device) -> dict[str, str | None]:
    """Each built-in backend's reason for not running on `device`, or None. Those that it tries first come first."""
    names = dict.fromkeys((*backends.ORDER[device.type], *backends.BUILT_IN))
    return {name: backends.load(name).unavailable(device) for name in names} | {backends.REFERENCE: None}


def _description(device: torch.device) -> str:
    if device.type == "cpu":
        isa = f", kernels for {cpu.current_isa()}" if cpu.current_isa() else ""
        return f"{platform.machine()}, {torch.get_num_threads()} of {os.cpu_count()} threads{isa}"
    if device.type == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    npu = importlib.import_module(vendor.TORCH_NPU).npu
    version = npu.utils.get_cann_version() or "of unknown version"
    return f"{npu.device_count()} x {npu.get_device_name()}, CANN {version}"
