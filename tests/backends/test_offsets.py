"""Offsets past 2^31, from strided views of a buffer that is almost all untouched."""

import functools
import mmap
import tempfile

import pytest
import torch

from tests.backends.harness import assert_values
from tests.backends.records import each_record
from tests.backends.test_main_grad import Layer

SLOT = 2**17  # elements for one slice of one tensor; the tensors of a call interleave
PERIOD = 16 * SLOT
SPAN = 2**31 + 1030 * PERIOD


def _buffer(dtype, device):
    if device != "cpu":
        return torch.empty(SPAN, dtype=dtype, device=device)
    # A sparse file needs no memory. Its first part makes a wrapped offset read zeros instead of ending the process.
    with tempfile.TemporaryFile() as file:
        file.truncate((2**31 + SPAN) * dtype.itemsize)
        pages = mmap.mmap(file.fileno(), 0)
    pages.madvise(mmap.MADV_RANDOM)
    return torch.frombuffer(pages, dtype=dtype)[2**31 :]


@pytest.fixture
def spread(target):
    """Gives a copy of a tensor whose last slice along an axis starts past 2^31."""
    buffer = functools.cache(lambda dtype: _buffer(dtype, target.device))
    slots = iter(range(0, PERIOD, SLOT))

    def spread(tensor, axis):
        if not tensor.is_floating_point() or tensor.shape[axis] < 2:
            return tensor
        moved = tensor.movedim(axis, 0).contiguous()
        stride = -(-(2**31) // ((len(moved) - 1) * PERIOD)) * PERIOD
        view = buffer(tensor.dtype)[next(slots) :].as_strided(moved.shape, (stride, *moved.stride()[1:]))
        view.data.copy_(moved)  # the views share a version counter, and some are already saved for backward
        return view.movedim(0, axis)

    return spread


@each_record
@pytest.mark.parametrize("axis", [0, -1])
def test_operands_and_cotangents(on, spread, record, axis):
    def cotangents(outputs):
        seeds = [torch.randn_like(out) if out.is_floating_point() else None for out in outputs]
        return [seed if seed is None or seed.ndim == 0 else spread(seed, axis) for seed in seeds]

    args = [spread(tensor, axis) for tensor in record.args(on.dtype)]
    on.check(record.call, *args, cotangents=cotangents)


def test_main_grad(on, spread):
    layer = Layer(on)
    layer.parameter.main_grad = spread(torch.ones(3, 6, 4), 0)
    with on.forced():
        layer(layer.x).backward(layer.d_y)
    assert_values(layer.parameter.main_grad.cpu(), layer.gradient + 1, 0)
