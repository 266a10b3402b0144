"""The compressor: src/compress/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.dsa import on_host
from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel


def dsa_compress(kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, out: Any) -> None:
    if out.pooled.numel():
        native.dsa_compress(kv, gate, position_bias, *on_host(actual_seq_len), *out)


def dsa_compress_backward(
    d_pooled: Tensor, kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, out: Any
) -> None:
    native.dsa_compress_backward(d_pooled, kv, gate, position_bias, *on_host(actual_seq_len), *out)


KERNELS = {run.__name__: Kernel(run) for run in (dsa_compress, dsa_compress_backward)}
