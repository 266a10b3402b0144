"""The backend's launches, sent to those functions."""

import ctypes
import itertools
import json
from contextlib import contextmanager
from unittest import mock

import torch

from hmops.kernels import triton as backend
from hmops.kernels.triton import launch
from tests.kernels.triton.compilation.record import describe
from tests.kernels.triton.lowered.binaries import function_for, runtime

_SCALARS = {"fp32": ctypes.c_float, "i32": ctypes.c_int32, "i64": ctypes.c_int64}


def _memref(address):
    """Allocation, data, offset, size and stride. A kernel makes its own views, and reads only the data's address."""
    return map(ctypes.c_int64, (address, address, 0, 0, 1))


def submit(kernel, grid, device, arguments):
    """One program after another."""
    description = describe(kernel, arguments)
    function = function_for(kernel, description)
    values = [ctypes.c_int64(0), *_memref(0), *_memref(0)]  # the chip's synchronisation address, lock and workspace
    for name, kind in json.loads(description)["signature"].items():
        value = arguments[name]
        values += _memref(value.data_ptr()) if isinstance(value, torch.Tensor) else [_SCALARS[kind](value)]
    grid = (*grid, 1, 1)[:3]
    for program in itertools.product(*map(range, grid)):
        function(*values, *map(ctypes.c_int32, (*grid, *program)))
        runtime().release()


@contextmanager
def lowered():
    with mock.patch.object(backend, "unavailable", return_value=None), mock.patch.object(launch, "submit", submit):
        yield
