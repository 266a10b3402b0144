"""The three packages that have mHC's ops. Ops of the same role take the same arguments, within other limits."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from hmops.kernels.cann.kernel import A2_AND_A3, VendorKernel
from hmops.kernels.cann.limits import HALVES, at_most, multiple_of, one_of
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import OMNI, OPS_TRANSFORMER, TORCH_NPU, VendorOp, chip
from hmops.kernels.interface import Kernel, Spec

STREAM_COUNTS = (4, 6, 8)


class Source(NamedTuple):
    package: str
    chips: tuple[str, ...]
    ops: Mapping[str, VendorOp]

    def kernel(self, run: Callable[..., Any], declines: Callable[..., str | None]) -> Kernel:
        return VendorKernel(run, declines, chips=self.chips, name=self.package)

    def stream_limits(self, streams: Spec, n: int, step_on_950: int | None = None) -> str | None:
        """Only the projection limits D on the 950."""
        width = streams.shape[1] // n
        if reason := one_of("x", streams.dtype, *HALVES):
            return reason
        if self.package == OMNI:
            return one_of("n", n, *STREAM_COUNTS) or multiple_of("D", width, 16) or at_most("n·D", n * width, 65535)
        if chip() != "950":
            return one_of("n", n, 4) or multiple_of("D", width, 128) or at_most("D", width, 100000)
        if (reason := one_of("n", n, *STREAM_COUNTS)) or step_on_950 is None:
            return reason
        return multiple_of("D", width, step_on_950) or at_most("D", width, 16384)


def _source(package: str, chips: tuple[str, ...], **names: str) -> Source:
    ops = {role: VendorOp(name, package, listed=package != OMNI) for role, name in names.items()}
    return Source(package, chips, ops)


OF_OPS_TRANSFORMER = _source(
    OPS_TRANSFORMER,
    A2_AND_A3,
    pre_sinkhorn="mhc_pre_sinkhorn",
    pre_sinkhorn_backward="mhc_pre_sinkhorn_backward",
    post="mhc_post",
    post_backward="mhc_post_backward",
)
OF_OMNI = _source(
    OMNI,
    A2_AND_A3,
    pre="npu_manifold_constrained_hyper_connection_pre",
    pre_backward="npu_manifold_constrained_hyper_connection_pre_grad",
    sinkhorn="npu_sinkhorn",
    sinkhorn_backward="npu_sinkhorn_grad",
    post="npu_ai_infra_manifold_constrained_hyper_connection_post",
    post_backward="npu_ai_infra_mhc_post_grad",
)
OF_TORCH_NPU = _source(
    TORCH_NPU,
    (),
    pre="npu_mhc_pre",
    pre_backward="npu_mhc_pre_backward",
    sinkhorn="npu_mhc_sinkhorn",
    sinkhorn_backward="npu_mhc_sinkhorn_backward",
    post="npu_mhc_post",
    post_backward="npu_mhc_post_backward",
)


def as_streams(x: Tensor, n: int) -> Tensor:
    """[T, n·D] as [1, T, n, D]."""
    return dense(x).view(1, len(x), n, -1)
