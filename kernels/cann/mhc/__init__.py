"""mHC on the vendor's kernels. For A2 and A3, cann_ops_transformer has the current ones and omni the older."""

from hmops.kernels.cann.mhc import fused_pre, post, pre, sinkhorn
from hmops.kernels.cann.mhc.sources import OF_OMNI, OF_OPS_TRANSFORMER, OF_TORCH_NPU

_UNFUSED = OF_OMNI, OF_TORCH_NPU

KERNELS = {
    "mhc_pre": [fused_pre.FORWARD, *map(pre.forward_kernel, _UNFUSED)],
    "mhc_pre_backward": [fused_pre.BACKWARD, *map(pre.backward_kernel, _UNFUSED)],
    "sinkhorn": [*map(sinkhorn.forward_kernel, _UNFUSED)],
    "sinkhorn_backward": [*map(sinkhorn.backward_kernel, _UNFUSED)],
    "mhc_post": [*map(post.forward_kernel, (OF_OPS_TRANSFORMER, *_UNFUSED))],
    "mhc_post_backward": [*map(post.backward_kernel, (OF_OPS_TRANSFORMER, *_UNFUSED))],
}
