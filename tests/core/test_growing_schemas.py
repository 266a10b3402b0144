"""An op gains an option with a default, or saves an output for one device's kernels, and nothing else changes."""

import io
import math
from collections.abc import Sequence

import pytest
import torch
from torch import Tensor
from torch.func import grad, hessian, jvp, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import hmops
from hmops.testing import check_grads
from tests.core.test_define_op import fresh_name, like_x, sine


def shifted_sine(x: Tensor, scale: float = 1.0, shift: Tensor | None = None) -> Tensor:
    return scale * (x if shift is None else x + shift).sin()


def grown(name):
    def vjp(d_y, x, scale, shift):
        return scale * d_y * (x if shift is None else x + shift).cos()

    return hmops.define_op(name, shifted_sine, vjp, like_x, differentiable=["x"], flops=lambda scale: int(scale))


@pytest.mark.parametrize("options", [(), (1.0, None), (2.0,), (1.0, torch.ones(3))], ids=str)
def test_every_rule_gets_the_defaults(options):
    op, x = grown(fresh_name()), torch.randn(3)

    def transformed(function):
        def total(x):
            return function(x, *options).sum()

        return vmap(grad(total))(x[None]), jvp(total, (x,), (x,)), hessian(total)(x)

    assert_close(transformed(op.primitive), transformed(shifted_sine))
    assert hmops.explain(op, x, *options).backend == "reference"
    with FlopCounterMode(display=False) as counter:
        op(x, *options)
    assert counter.get_total_flops() == (options or (1,))[0]


def test_a_program_stored_before_the_option_still_runs():
    name, x = fresh_name(), torch.randn(3)
    op = hmops.define_op(name, sine, lambda d_y, x: d_y * x.cos(), like_x)

    class Module(torch.nn.Module):
        def forward(self, x):
            return op(x)

    torch.export.save(torch.export.export(Module(), (x,)), stored := io.BytesIO())
    grown(name)
    stored.seek(0)
    assert_close(grad(lambda x, module: module(x).sum())(x, torch.export.load(stored).module()), x.cos())


def test_defaults_of_every_type_arrive():
    def forward(
        x: Tensor,
        limit: float = math.inf,
        dtype: torch.dtype = torch.float16,
        text: str = 'a "b"\\',
        dims: Sequence[int] = (0, -1),
        count: int = -3,
        eps: float = 1e-6,
        whole: float = 2,
        flag: bool = True,
    ) -> Tensor:
        seen.extend((limit, dtype, text, dims, count, eps, whole, flag))
        return x

    seen = []
    hmops.define_op(fresh_name(), forward, None, like_x)(torch.ones(1))
    assert seen == [math.inf, torch.float16, 'a "b"\\', [0, -1], -3, 1e-6, 2, True]


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("has_hvp", [False, True])
def test_an_output_is_saved_only_on_the_devices_whose_kernels_read_it(device, has_hvp):
    def exp(x: Tensor) -> Tensor:
        return x.exp()

    rules = {"jvp": lambda vjp, d_x: vjp(d_y=d_x), "hvp": lambda t_x, d_y, x: t_x * d_y * x.exp()} if has_hvp else {}
    op = hmops.define_op(fresh_name(), exp, lambda d_y, x: d_y * x.exp(), like_x, saved_on={"y": [device]}, **rules)
    seen = []

    @op.register_vjp_kernel("reads_y")
    def kernel(d_y, x, y):
        seen.append(y)
        return d_y * (x.exp() if y is None else y)

    x = torch.randn(3, requires_grad=True)
    op(x).sum().backward()
    assert_close(seen, [x.exp() if device == "cpu" else None])
    assert ("y" in op.fwd(x)[1].tensors) == (device == "cpu")
    check_grads(op, (x,))
