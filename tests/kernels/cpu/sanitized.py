"""The pytest plugin of `make sanitize`. It has the cpu backend load the sanitized build in place of the usual one."""

from pathlib import Path

import pytest

import hmops.kernels.cpu
from hmops.kernels.cpu import extension

BUILD = Path(__file__).parents[3] / "build" / "sanitize"

hmops.kernels.cpu.__path__.insert(0, str(BUILD))


def pytest_configure():
    if reason := extension.load():
        raise pytest.UsageError(f"the sanitized cpu backend {reason}")
    for isa in extension.supported_isas():
        if not any(BUILD.glob(f"_{isa}.*")):
            raise pytest.UsageError(f"{BUILD} has no build for {isa}, so its tests would run unsanitized")
