"""Threads, asyncio tasks and forks."""

import asyncio
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hmops
from hmops import diagnostics
from hmops.core.dispatch.observers import observe


def backend_now(function=hmops.sinkhorn):
    with observe((calls := []).append):
        function(torch.ones(2, 2))
    return calls[0].backend


@pytest.mark.parametrize("compiled", [False, True])
def test_overlapping_tasks_keep_their_own_backends(compiled):
    function = torch.compile(hmops.sinkhorn, backend="eager", fullgraph=True) if compiled else hmops.sinkhorn

    async def task(name, pauses):
        with hmops.backend(name):
            for _ in range(pauses):
                await asyncio.sleep(0)
            inside = backend_now(function)
        return inside, backend_now(function)

    async def both():
        return await asyncio.gather(task("reference", 1), task("auto", 2))

    assert asyncio.run(both()) == [("reference", "cpu"), ("cpu", "cpu")]
    assert backend_now() == "cpu"


def test_two_threads_may_share_a_backend_object():
    shared = hmops.backend("cpu")
    with ThreadPoolExecutor(1) as other, hmops.backend("reference"):
        with shared:
            other.submit(shared.__enter__).result()
        assert backend_now() == "reference"
        other.submit(shared.__exit__).result()
        assert other.submit(backend_now).result() == "cpu"


def test_leaving_a_block_that_another_task_entered_ends_no_other():
    block = hmops.backend("cpu")

    async def enter():
        block.__enter__()

    with hmops.backend("reference"):
        asyncio.run(enter())
        block.__exit__()
        assert backend_now() == "reference"
    assert backend_now() == "cpu"


def test_a_block_outlasts_a_graph_break():
    def program(x):
        with hmops.backend("reference"):
            x = hmops.sinkhorn(x)
            torch._dynamo.graph_break()
            x = hmops.sinkhorn(x)
        return hmops.sinkhorn(x)

    with observe((calls := []).append):
        torch.compile(program, backend="eager")(torch.ones(2, 2))
    assert [call.backend for call in calls] == ["reference", "reference", "cpu"]


FIRST_CALLS = """
import time, torch, hmops
from concurrent.futures import ThreadPoolExecutor
from importlib import _bootstrap

set_attributes = _bootstrap._init_module_attrs
def slowly(spec, module, **options):  # an extension module is in sys.modules before it has its __spec__
    time.sleep(0.05 * spec.name.startswith("hmops.kernels.cpu._"))
    return set_attributes(spec, module, **options)
_bootstrap._init_module_attrs = slowly

def call(i):
    time.sleep(0.01 * i)
    with hmops.backend("cpu"):
        hmops.sinkhorn(torch.ones(i + 1, 2, 2))
import hmops.kernels.cpu
with ThreadPoolExecutor(16) as pool:
    list(pool.map(call, range(16)))
"""


def test_many_threads_may_make_the_first_call():
    subprocess.run([sys.executable, "-c", FIRST_CALLS], check=True, timeout=200)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_while_a_call_is_being_recorded_goes_on(tmp_path):
    def work():
        torch.set_num_threads(1)
        hmops.sinkhorn(torch.ones(2, 2))

    with diagnostics.capture(tmp_path) as recorder:
        holding, done = threading.Event(), threading.Event()

        def hold():
            with recorder._lock:
                holding.set()
                done.wait()

        threading.Thread(target=hold, daemon=True).start()
        holding.wait()
        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
        worker.join(30)
        done.set()
    worker.kill()
    assert (worker.exitcode, diagnostics.load(tmp_path).calls) == (0, ())
