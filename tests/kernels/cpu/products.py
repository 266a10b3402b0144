"""What the tests of the kernels built on the matrix product share."""

from contextlib import contextmanager

import pytest
import torch

import hmops
from hmops.kernels.cpu import extension

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(params=extension.supported_isas(), autouse=True)
def isa(request):
    torch.manual_seed(0)
    with extension.using(request.param), hmops.backend("cpu"):
        yield


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums of products are exact in float32, in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def laid_out(tensor, layout):
    """The same values with other strides, and NaN in the gaps."""
    if layout == "transposed":
        return laid_out(tensor.mT, "rows").mT
    rows, columns = tensor.shape[-2:]
    step = 2 if layout == "scattered" else 1
    room = tensor.new_full((*tensor.shape[:-2], rows, step * columns + 3), torch.nan)
    return room[..., 1 : 1 + step * columns : step].copy_(tensor)
