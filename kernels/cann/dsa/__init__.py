"""DeepSeek sparse attention on the vendor's kernels, best first."""

from hmops.kernels.cann.dsa import (
    dense_loss,
    fused_loss,
    indexer,
    latent_attention,
    slot_attention,
    sparse_loss,
    window_attention,
)

KERNELS = {
    "dsa_indexer": indexer.KERNELS,
    "dsa_sparse_attention": [window_attention.FORWARD, latent_attention.FORWARD, slot_attention.FORWARD],
    "dsa_sparse_attention_backward": [window_attention.BACKWARD, latent_attention.BACKWARD],
    "dsa_kl_loss": [fused_loss.FORWARD, sparse_loss.FORWARD],
    "dsa_kl_loss_backward": [fused_loss.BACKWARD, sparse_loss.BACKWARD],
    **dense_loss.KERNELS,
}
