"""Running a call on one target."""

from contextlib import contextmanager, nullcontext

import torch

import hmops
from hmops.testing import compare_backends
from hmops.testing._catalogue import Draw
from hmops.testing._flat import FlatCall, gradients, map_tensors


class RightlyDeclined(Exception):
    """Ends a test, which passes: all that is asked of this target is that it declines the call."""


class Harness:
    """Tests build their operands on the CPU, and get results back there."""

    def __init__(self, target):
        self.target = target
        # The vendor's kernels take mostly narrow dtypes, so a test of one dtype would not reach them in float32.
        narrow = [dtype for dtype in target.dtypes if dtype != torch.float32]
        self.dtype = narrow[0] if target.limited and narrow else target.dtypes[0]

    def draw(self, dtype=None, seed=0):
        return Draw(dtype or self.dtype, "cpu", seed)

    def place(self, value):
        return map_tensors(lambda tensor: _with_strides(tensor, self.target.device), value)

    def confirm_decline(self, message):
        primitive, _, reason = message.partition(f": the forced backend {self.target.backend!r} ")
        assert self.target.limited, message
        assert self.target.may_decline(primitive, reason), f"it should have served this call: {message}"

    @contextmanager
    def forced(self):
        try:
            with hmops.backend(self.target.backend), _empty_gives_nan():
                yield
        except hmops.BackendError as error:
            self.confirm_decline(str(error))
            raise RightlyDeclined from error

    def check(self, op, *args, cotangents=None, **kwargs):
        """Forward and backward against the float64 reference, with no input changed and no memory left unwritten.

        test_catalogue.py has the variants, as tests of their own.
        """
        with _empty_gives_nan() if self.target.backend == "reference" else nullcontext():  # the kit guards only kernels
            (comparison,) = compare_backends(
                op,
                self.place(args),
                self.place(kwargs),
                backends=[self.target.backend],
                cotangents=cotangents,
                variants=False,
            )
        if comparison.exception is not None:
            raise comparison.exception
        assert not comparison.failed, str(comparison)
        if comparison.declined is not None:
            self.confirm_decline(comparison.declined)

    def forward(self, op, *args, **kwargs):
        with self.forced(), torch.no_grad():
            return map_tensors(torch.Tensor.cpu, op(*self.place(args), **self.place(kwargs)))

    def vjp(self, op, *args, cotangents=None, **kwargs):
        """The outputs, and the gradient of each float tensor. Cotangents are ones, or None to leave one out."""
        call = FlatCall(op, self.place(args), self.place(kwargs))
        with self.forced():
            leaves = call.leaves(call.tensors)
            outputs = call(*leaves)
            given = [torch.ones_like(output) for output in outputs] if cotangents is None else self.place(cotangents)
            grads = gradients(outputs, leaves, given)
        return map_tensors(lambda tensor: tensor.detach().cpu(), (outputs, grads))


@contextmanager
def _empty_gives_nan():
    """torch does that in its deterministic mode."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _with_strides(tensor, device):
    if tensor.device.type == torch.device(device).type:
        return tensor
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device)
    moved = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return moved.requires_grad_(tensor.requires_grad)


def assert_values(actual, expected, tolerance=1e-6):
    """Against literal values, to `tolerance` or one unit in the last place, whichever is more."""
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(actual.shape)
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(actual.dtype).eps, atol=tolerance)


def assert_zero(tensor):
    assert tensor.numel() > 0
    assert not tensor.any(), tensor
