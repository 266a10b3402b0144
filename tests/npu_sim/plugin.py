"""`pytest -p tests.npu_sim.plugin` runs on the simulated NPU those tests that take a target, and this folder's."""

import pytest

from tests.backends.target import Target
from tests.npu_sim import stack  # noqa: F401 (the device must exist before any conftest looks for one)


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run one in N of the shared suites' tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def has_target(item):
        return hasattr(item, "callspec") and any(isinstance(value, Target) for value in item.callspec.params.values())

    wanted = set([item for item in items if has_target(item)][:: config.getoption("every")])
    wanted |= {item for item in items if item.nodeid.startswith("tests/npu_sim/")}
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]
