"""Gloo ranks that are started once, and then run one test's function after another."""

import datetime
import functools
import multiprocessing.connection
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.conftest import PROCESSES

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_SECONDS = 240


@functools.cache
def mesh_of(*shape):
    """Cached, because each new mesh connects the ranks again."""
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "ep")[-len(shape) :])


def _serve(rank, size, store, connection):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_SECONDS)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    while True:
        function, args = connection.recv()
        torch.manual_seed(0)
        try:
            function(*args)
        except BaseException:  # pytest's outcomes are not Exceptions
            connection.send(f"rank {rank}: {traceback.format_exc()}")
        else:
            connection.send(None)


class Ranks:
    def __init__(self, size, folders):
        self.size, self.folders = size, folders
        self.processes, self.connections = [], []

    def start(self):
        store = str(self.folders.mktemp("ranks") / "store")
        for rank in range(self.size):
            ours, theirs = PROCESSES.Pipe()
            self.connections.append(ours)
            self.processes.append(PROCESSES.Process(target=_serve, args=(rank, self.size, store, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    def run(self, function, *args):
        """Call a module-level function on every rank, with equal seeds, and fail if it fails on any."""
        if not self.processes:
            self.start()
        for connection in self.connections:
            connection.send((function, args))
        waiting, failures = list(self.connections), []
        while waiting and (ready := multiprocessing.connection.wait(waiting, 5 if failures else _SECONDS)):
            for connection in ready:
                waiting.remove(connection)
                try:
                    failures += filter(None, [connection.recv()])
                except EOFError:
                    failures.append("a rank died")
        if waiting or 0 < len(failures) < self.size or "a rank died" in failures:
            self.stop()  # the ranks are out of step, so the next test gets new ones
        if waiting or failures:
            pytest.fail(failures[0] if failures else f"no answer in {_SECONDS} s", pytrace=False)
