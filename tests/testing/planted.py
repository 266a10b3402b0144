"""x · exp(w · x) on rows, made in each way that torch offers, with or without a fault."""

import itertools

import torch
from hypothesis import strategies as st
from torch import Tensor

import hmops
from hmops.testing import strategies

_serial = itertools.count()


def fresh_name():
    """torch cannot define an op twice."""
    return f"planted::op{next(_serial)}"


def forward(x: Tensor, w: Tensor) -> Tensor:
    return x * (w * x).exp()


def vjp(d_y: Tensor, x: Tensor, w: Tensor):
    growth = (w * x).exp()
    return d_y * growth * (1 + w * x), (d_y * growth * x * x).sum(0)


def defined(vjp=vjp, shapes=lambda x: x, kernel=None, vjp_kernel=None):
    op = hmops.define_op(fresh_name(), forward, vjp, shapes, rows=["x"])
    if kernel:
        op.register_kernel("planted")(kernel)
    if vjp_kernel:
        op.register_vjp_kernel("planted")(vjp_kernel)
    return op


def raw(fake=lambda x, w: torch.empty_like(x)):
    """A torch.library op, which has no forward mode and whose rules nothing checks."""
    op = torch.library.custom_op(fresh_name(), forward, mutates_args=())
    op.register_fake(fake)

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    op.register_autograd(lambda ctx, d_y: vjp(d_y, *ctx.saved_tensors), setup_context=save)
    return op


def function(stale=False, batch_axis=0, jvp_factor=1.0):
    """An autograd.Function with every rule that torch.func asks for."""

    class Planted(torch.autograd.Function):
        forward = staticmethod(forward)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)
            ctx.growth = (inputs[0] * inputs[1]).exp().detach()

        @staticmethod
        def backward(ctx, d_y):
            x, w = ctx.saved_tensors
            growth = ctx.growth if stale else (w * x).exp()
            return d_y * growth * (1 + w * x), (d_y * growth * x * x).sum(0)

        @staticmethod
        def jvp(ctx, d_x, d_w):
            x, w = ctx.saved_tensors
            return jvp_factor * (w * x).exp() * (d_x * (1 + w * x) + d_w * x * x)

        @staticmethod
        def vmap(info, in_dims, x, w):
            x, w = (t[None] if axis is None else t.movedim(axis, 0) for t, axis in zip((x, w), in_dims, strict=True))
            return forward(x, w[:, None]), batch_axis

    return Planted.apply


def operands(dtype=torch.float32, rows=3, columns=5):
    return torch.randn(rows, columns).to(dtype), (torch.randn(columns) / 2).to(dtype)


@st.composite
def arguments(draw):
    rows, columns = draw(strategies.sizes(0, 9)), draw(strategies.sizes(0, 20))
    return draw(strategies.tensors((rows, columns))), draw(strategies.tensors((columns,), scale=0.25))
