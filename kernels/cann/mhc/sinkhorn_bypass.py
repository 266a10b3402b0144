"""Making mhc_pre_sinkhorn_backward take a cotangent of Sinkhorn's logits, where it expects one of Sinkhorn's result.

It walks back through the saved steps. With N a step's matrix and s its sums, each gives (g − Σ g·N) / (s + eps), but
the softmax gives (g − Σ g·N)·N. So if every N is tiny and every s is 1 − eps, the walk only multiplies by that N.
"""

import functools

import torch
from torch import Tensor

from hmops.kernels.cann.operands import float32
from hmops.kernels.cann.vendor import VendorOp
from hmops.kernels.graph_capture import refuse_trial_under_capture
from hmops.kernels.interface import Unusable

ITERATIONS = 20  # the vendor takes no other count
_TINY = 2.0**-32


def operands(d_res_logits: Tensor, hc_eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The vendor's gradHRes, sumOut and normOut for a cotangent [T, n, n]."""
    cotangent = float32(d_res_logits)[None]
    sums = cotangent.new_full((2 * ITERATIONS, *cotangent.shape[:-1]), 1 - hc_eps)
    return (cotangent / _TINY).flatten(2), sums, cotangent.new_full((2 * ITERATIONS, *cotangent.shape), _TINY)


def check_once(backward: VendorOp, device: torch.device) -> None:
    """The walk is in the kernel's source and in no manual, so another CANN might differ. This costs one sync."""
    if not _gets_through(backward, device):
        raise Unusable(f"has a {backward.name} whose Sinkhorn cannot be bypassed")


@functools.cache
def _gets_through(backward: VendorOp, device: torch.device) -> bool:
    """For one token, the bias's gradient is the cotangent of the logits."""
    refuse_trial_under_capture("cann", device)
    n, width, hc_eps = 4, 128, 1e-2
    zeros = functools.partial(torch.zeros, dtype=torch.float32, device=device)
    cotangent = torch.arange(1, n * n + 1, dtype=torch.float32, device=device)
    d_h_res, sums, steps = operands(cotangent.view(1, n, n), hc_eps)
    x, columns = zeros(1, 1, n, width).bfloat16(), n * n + 2 * n
    parameters = zeros(columns, n * width), zeros(3), zeros(columns)
    saved = zeros(1, 1, n), zeros(1, 1, columns), zeros(1, 1, 1), sums, steps
    *_, d_bias = backward(zeros(1, 1, width).bfloat16(), zeros(1, 1, n), d_h_res, x, *parameters, *saved, hc_eps)
    return torch.allclose(d_bias[2 * n :].cpu(), cotangent.cpu(), rtol=1e-4)
