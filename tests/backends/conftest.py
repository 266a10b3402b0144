"""Every test here runs on every target that this machine has. Select one with `-k <id>`."""

import importlib
import importlib.util
import re
import sys

import pytest

from hmops.core.dispatch.execution import forget_plans
from tests.backends.harness import Harness, RightlyDeclined
from tests.backends.target import Target


def _targets():
    if "tests.npu_sim.plugin" in sys.modules:
        yield from importlib.import_module("tests.npu_sim.targets").TARGETS
        return
    yield Target("reference", "reference")
    for backend in ("cpu", "triton", "cann"):
        package = f"tests.kernels.{backend}"
        if importlib.util.find_spec(package) and importlib.util.find_spec(f"{package}.targets"):
            yield from importlib.import_module(f"{package}.targets").TARGETS


TARGETS = [target for target in _targets() if not target.skip]


def pytest_generate_tests(metafunc):
    """A test that takes `dtype` runs in each of its target's. Others get its first, as `on.dtype`."""
    if "dtype" in metafunc.fixturenames:
        pairs = [(target, dtype) for target in TARGETS for dtype in target.dtypes]
        ids = [f"{target.id}-{str(dtype).removeprefix('torch.')}" for target, dtype in pairs]
        metafunc.parametrize(("target", "dtype"), pairs, ids=ids)
    elif "target" in metafunc.fixturenames:
        metafunc.parametrize("target", TARGETS, ids=[target.id for target in TARGETS])


def pytest_collection_modifyitems(config, items):
    """This sees the tests of every folder, wherever one has a target among its parameters."""

    def is_wanted(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        targets = [value for value in values if isinstance(value, Target)]
        return all(not target.skip and re.search(target.only, item.nodeid) for target in targets)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    try:
        return (yield)
    except RightlyDeclined:
        return True


@pytest.fixture
def on(target):
    if target.skip:
        pytest.skip(target.skip)
    with target.setup():
        forget_plans()
        yield Harness(target)
    forget_plans()
