"""mhc_post."""

from functools import partial

from torch import Tensor

from hmops.kernels.cann.mhc.sources import Source, as_streams
from hmops.kernels.cann.operands import dense, float32
from hmops.kernels.cann.vendor import VendorOp
from hmops.kernels.interface import Kernel, Spec


def _operands(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, n: int) -> tuple[Tensor, ...]:
    """The kernels apply h_res transposed, as we do; torch_npu's manual prints it the other way."""
    return as_streams(residual, n), float32(h_res)[None], dense(x)[None], float32(h_post)[None]


def _forward(op: VendorOp, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Tensor:
    return op(*_operands(x, residual, h_post, h_res, num_stream)).view(residual.shape)


def _backward(
    op: VendorOp, d_y: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int
) -> tuple[Tensor, ...]:
    operands = _operands(x, residual, h_post, h_res, num_stream)
    d_residual, d_h_res, d_x, d_h_post = op(as_streams(d_y, num_stream), *operands)
    return d_x[0], d_residual.view(residual.shape), d_h_post[0], d_h_res[0]


def _limits(source: Source, op: VendorOp, residual: Spec, num_stream: int) -> str | None:
    return op.missing() or source.stream_limits(residual, num_stream)


def forward_kernel(source: Source) -> Kernel:
    op = source.ops["post"]
    return source.kernel(partial(_forward, op), partial(_limits, source, op))


def backward_kernel(source: Source) -> Kernel:
    op = source.ops["post_backward"]
    return source.kernel(partial(_backward, op), partial(_limits, source, op))
