"""Sinkhorn by itself. cann_ops_transformer has it only inside its mhc_pre."""

from functools import partial

from torch import Tensor

from hmops.kernels.cann.limits import at_most, one_of
from hmops.kernels.cann.mhc.sources import STREAM_COUNTS, Source
from hmops.kernels.cann.operands import float32
from hmops.kernels.cann.vendor import VendorOp, first_missing
from hmops.kernels.interface import Kernel, Spec


def _forward(op: VendorOp, h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    return op(float32(h_res)[None], eps=eps, num_iters=sinkhorn_iters, out_flag=0)[0][0]


def _backward(
    forward: VendorOp, backward: VendorOp, d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float
) -> Tensor:
    """The vendor's backward reads every step, in a layout that follows its tiling, so its forward runs again."""
    _, steps, sums = forward(float32(h_res)[None], eps=eps, num_iters=sinkhorn_iters, out_flag=1)
    return backward(float32(d_y)[None], steps, sums)[0]


def _limits(ops: tuple[VendorOp, ...], h_res: Spec, sinkhorn_iters: int) -> str | None:
    return (
        first_missing(*ops)
        or one_of("n", h_res.shape[-1], *STREAM_COUNTS)
        or at_most("sinkhorn_iters", sinkhorn_iters, 100)
        or at_most("tokens", h_res.shape[0], 65536)
    )


def forward_kernel(source: Source) -> Kernel:
    op = source.ops["sinkhorn"]
    return source.kernel(partial(_forward, op), partial(_limits, (op,)))


def backward_kernel(source: Source) -> Kernel:
    ops = source.ops["sinkhorn"], source.ops["sinkhorn_backward"]
    return source.kernel(partial(_backward, *ops), partial(_limits, ops))
