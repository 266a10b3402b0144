"""DeepSeek sparse attention. These files launch the kernels of device/{dsa,slots,gathered,sparse,compress}.py."""

from hmops.kernels.triton.dsa import attention, compress, dense_loss, indexer, sparse_loss

KERNELS = compress.KERNELS | indexer.KERNELS | attention.KERNELS | sparse_loss.KERNELS | dense_loss.KERNELS
