"""DeepSeek sparse attention on the vendor's kernels."""

from hmops.kernels.cann.dsa import dense_loss, slot_attention

KERNELS = dense_loss.KERNELS | slot_attention.KERNELS
