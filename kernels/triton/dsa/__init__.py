"""DeepSeek sparse attention. The attention and its loss each have fused kernels for CUDA, and stages for any chip."""

from hmops.kernels.triton.dsa import (
    compress,
    dense_loss,
    fused_attention,
    fused_loss,
    indexer,
    staged_attention,
    staged_loss,
)

_FUSED, _STAGED = fused_attention.KERNELS | fused_loss.KERNELS, staged_attention.KERNELS | staged_loss.KERNELS
KERNELS = {name: [_FUSED[name], _STAGED[name]] for name in _STAGED} | compress.KERNELS | indexer.KERNELS
KERNELS |= dense_loss.KERNELS
