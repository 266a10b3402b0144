import os
from pathlib import Path

import pytest
import torch

# The processes that tests start import this checkout too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
if ACCELERATOR is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is imported


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores; tests of threading ask for more
