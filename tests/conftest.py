import gc
import multiprocessing
import os
from functools import partial
from pathlib import Path

import pytest
import torch

# The processes that tests start import this checkout too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

# Inductor would first try out every instruction set, each in a process of its own.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# `make test-all` sets it. Without it, the slowest parts run on fewer ops and sizes: see repeats.py.
EXHAUSTIVE = os.environ.get("HMOPS_TEST_ALL") == "1"
ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
if ACCELERATOR is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is imported

# Fresh processes, in which torch and its compiler are already imported.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "torch._inductor.compile_fx"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores; tests of threading ask for more
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(config, items):
    if not EXHAUSTIVE:
        from tests.repeats import is_a_repeat  # it imports hmops, which must find the environment set

        config.hook.pytest_deselected(items=list(filter(is_a_repeat, items)))
        items[:] = [item for item in items if not is_a_repeat(item)]


def _in_a_large_frame(run):
    """From 3.11 on, CPython maps and unmaps a 16 KiB chunk of its stack for each call that crosses a chunk's end.

    Triton's interpreter makes millions of those. A large frame opens a chunk twice its size, which holds them all.
    """
    return run()


_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=2**15)


def pytest_itemcollected(item):
    item.runtest = partial(_in_a_large_frame, item.runtest)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch, transformers and the tests
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or triton reports its objects as leaked
