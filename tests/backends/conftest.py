"""Every test here runs on every target. Select one with `-k <id>`."""

import importlib
import importlib.util

import pytest

from hmops.core.execution import forget_plans
from tests.backends.harness import Harness
from tests.backends.target import Target


def _targets():
    yield Target("reference", "reference")
    for backend in ("cpu", "triton", "cann"):
        package = f"tests.kernels.{backend}"
        if importlib.util.find_spec(package) and importlib.util.find_spec(f"{package}.targets"):
            yield from importlib.import_module(f"{package}.targets").TARGETS


TARGETS = list(_targets())


def pytest_generate_tests(metafunc):
    """A test that takes `dtype` runs in each of its target's. Others get its first, as `on.dtype`."""
    if "dtype" in metafunc.fixturenames:
        pairs = [(target, dtype) for target in TARGETS for dtype in target.dtypes]
        ids = [f"{target.id}-{str(dtype).removeprefix('torch.')}" for target, dtype in pairs]
        metafunc.parametrize(("target", "dtype"), pairs, ids=ids)
    elif "target" in metafunc.fixturenames:
        metafunc.parametrize("target", TARGETS, ids=[target.id for target in TARGETS])


@pytest.fixture
def on(target):
    if target.skip:
        pytest.skip(target.skip)
    with target.setup():
        forget_plans()
        yield Harness(target)
    forget_plans()
